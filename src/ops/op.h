#pragma once

#include <variant>

#include "ops/activation.h"
#include "ops/adamw.h"
#include "ops/adamw8.h"
#include "ops/attention.h"
#include "ops/combine.h"
#include "ops/convolve.h"
#include "ops/cross_entropy.h"
#include "ops/divergence.h"
#include "ops/dora.h"
#include "ops/dropout.h"
#include "ops/fused_matmul.h"
#include "ops/gate.h"
#include "ops/group_norm.h"
#include "ops/linear_attention.h"
#include "ops/logit_loss.h"
#include "ops/logits.h"
#include "ops/low_rank.h"
#include "ops/matmul.h"
#include "ops/multiply.h"
#include "ops/muon.h"
#include "ops/norm.h"
#include "ops/own_ranks.h"
#include "ops/packed_matmul.h"
#include "ops/paged_attention.h"
#include "ops/quantize.h"
#include "ops/repeat_rows.h"
#include "ops/rope.h"
#include "ops/route.h"
#include "ops/rows.h"
#include "ops/sample.h"
#include "ops/scale.h"
#include "ops/sums.h"
#include "ops/time_step.h"
#include "ops/unpack.h"

namespace weft::ops {

// All that a back end can be asked to compute. An operation's header has its struct, its signature
// and its portable kernel.
using Op =
    std::variant<Fill, FillNormal, Copy, GatherRows, ScatterRows, ColumnSum, Sum, Matmul, Norm,
                 NormBackward, Activation, ActivationBackward, Rope, RopeBackward, Attention,
                 AttentionBackward, PagedAttention, LinearAttention, LinearAttentionBackward, Route,
                 RouteBackward, Combine, CombineBackward, CapLogits, ShardLoss, CrossEntropy,
                 Divergence, Sample, AdamW, FusedMatmul, Quantize, Multiply, Convolve,
                 ConvolveBackward, RepeatRows, Dropout, AdaptedNorms, DoraGains, ScaleColumns,
                 ColumnDots, Gate, GateBackward, Scale, ScaleGradient, GroupNorm, GroupNormBackward,
                 TimeStep, TimeStepBackward, EditLogits, LogProbabilities, KeepOwnRanks, Unpack,
                 PackedMatmul, LowRankBackward, AdamW8, Nesterov, Normalize, Fp8Activation,
                 Fp8ActivationBackward, LogitLoss, Distribute, RouterWeightsBackward, TargetUnits>;

// Its arguments point into `op`.
Signature signature_of(Op& op);

}  // namespace weft::ops
