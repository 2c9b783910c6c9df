#pragma once

#include "weights/weights.h"

namespace weft {

enum class OptimizerKind : uint8_t { kAdamW, kAdamW8, kMuon };

struct OptimizerSettings {
  OptimizerKind kind = OptimizerKind::kAdamW;
  double beta1 = 0.9, beta2 = 0.999, eps = 1e-8;
  double weight_decay = 0;
  double clip = 1;  // The largest norm of all gradients together. 0 is no clipping.
};

// AdamW over each rank's shards.
class Optimizer {
 public:
  Optimizer(Weights& weights, const OptimizerSettings& settings);

  // Over all ranks. Waits for the device.
  double gradient_norm();
  // `update` counts from 1. Both leave the gradients zero.
  void apply(int64_t update, double lr, double gradient_norm);
  void discard_gradients();

 private:
  Weights& weights_;
  Backend& backend_;
  OptimizerSettings settings_;
  Tensor squares_;  // fp32 [1, 1]
};

enum class Decay : uint8_t { kConstant, kLinear, kCosine, kWsd };
const char* name_of(Decay decay);

// The rate rises linearly to `peak` at step `warmup`, and then decays toward `least`. WSD holds the
// peak until the last fifth of the steps.
struct LearningRate {
  Decay decay = Decay::kCosine;
  double peak = 0, least = 0;
  int64_t warmup = 0, steps = 0;

  double at(int64_t step) const;  // From 1.
};

}  // namespace weft
