#pragma once

#include "model/layers/linear_spec.h"

namespace weft {

// The parameters of the LoRA adapters on a linear layer's modules. AdapterCall computes with them.
// They run as one: the A's are stacked, and the B's lie along a diagonal. Experts have one adapter,
// whose A and B are stacked by expert as the layer's weight is.
struct Adapters {
  struct Adapter {
    int64_t first_output, outputs;  // Its columns of the layer's result.
    int64_t first_rank, rank;       // Its columns of x Aᵀ.
    float scale;
    uint64_t mask = 0;                      // Which of a step's dropout masks is its own.
    const Parameter* b = nullptr;           // [experts * outputs, rank]
    const Parameter* magnitudes = nullptr;  // DoRA's: fp32 [1, outputs]

    Tensor outputs_of(const Tensor& all) const { return all.slice_cols(first_output, outputs); }
    Tensor ranks_of(const Tensor& all) const { return all.slice_cols(first_rank, rank); }
  };

  // For the modules that --lora-targets names, which may be none.
  Adapters(const Builder& builder, const LinearSpec& spec);

  explicit operator bool() const { return !each.empty(); }

  std::vector<Adapter> each;
  std::optional<Adapter> together;  // All as one, if there are several and they have one scale.
  const Parameter* a = nullptr;     // [experts * ranks, inputs]
  // This rank's sizes. `ranks` is the sum of the adapters'.
  int64_t experts = 1, outputs = 0, ranks = 0;
  int64_t first_input = 0, all_inputs = 0;
  float dropout = 0;
  int64_t stacked = 0;                // As Lora has it.
  const Derived* joined_b = nullptr;  // [outputs, ranks], unless one B is that already.
  const Derived* gains = nullptr;     // Under DoRA, fp32 [2, outputs]: see ops::DoraGains.
};

}  // namespace weft
