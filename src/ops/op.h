#pragma once

#include <variant>

#include "ops/attention.h"
#include "ops/experts.h"
#include "ops/fused.h"
#include "ops/layers.h"
#include "ops/losses.h"
#include "ops/matmul.h"
#include "ops/rows.h"

namespace weft::ops {

// All that a back end can be asked to compute. One that lacks a case doesn't compile.
using Op =
    std::variant<Fill, FillNormal, Copy, GatherRows, ScatterRows, ColumnSum, Sum, Matmul, Norm,
                 NormBackward, Activation, ActivationBackward, Rope, RopeBackward, Attention,
                 AttentionBackward, CachedAttention, Route, RouteBackward, Combine, CombineBackward,
                 ShardLoss, CrossEntropy, Preference, Sample, AdamW, FusedMatmul, Quantize>;

// Its arguments point into `op`.
Signature signature_of(Op& op);

}  // namespace weft::ops
