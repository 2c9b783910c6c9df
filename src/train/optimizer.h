#pragma once

#include "train/muon.h"

namespace weft {

enum class OptimizerKind : uint8_t { kAdamW, kAdamW8, kMuon };

struct OptimizerSettings {
  OptimizerKind kind = OptimizerKind::kAdamW;
  double beta1 = 0.9, beta2 = 0.999, eps = 1e-8;
  double weight_decay = 0;
  double clip = 1;  // The largest norm of all gradients together. 0 is no clipping.
};

// What that optimizer keeps for a trained parameter.
Moments moments_of(OptimizerKind kind, const Parameter& parameter);

// Updates each rank's shards, span by span, with the method that the span's moments belong to.
class Optimizer {
 public:
  Optimizer(Weights& weights, const OptimizerSettings& settings);

  // Over all ranks. Waits for the device.
  double gradient_norm();
  // `update` counts from 1. Both leave the gradients zero.
  void apply(int64_t update, double lr, double gradient_norm);
  void discard_gradients();

 private:
  // Takes a bucket's gradients and state to its next master weights, values and state.
  void update_bucket(const Bucket& bucket, const ops::AdamWRule& adamw, const MuonRule& muon);

  Weights& weights_;
  Backend& backend_;
  OptimizerSettings settings_;
  Tensor squares_;                    // fp32 [1, 1]
  Tensor mean_book_, variance_book_;  // For moments in 8 bits.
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
