#pragma once

// Muon, as torch.optim.Muon defines it with adjust_lr_fn="match_rms_adamw".

#include "weights/weights.h"

namespace weft {

// Whether it is a linear layer's matrix or one of LoRA's factors, and no table, head or router.
bool is_hidden_matrix(const Parameter& parameter);

struct MuonRule {
  float lr;
  float keep;        // 1 - lr * weight_decay
  float grad_scale;  // From clipping.
};

// Updates the bucket's members that keep a momentum, and leaves their gradients zero. Every rank
// that holds a part of them calls it.
void muon_step(Weights& weights, const Bucket& bucket, const MuonRule& rule);

}  // namespace weft
