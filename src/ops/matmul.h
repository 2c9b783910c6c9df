#pragma once

#include "ops/signature.h"

namespace weft::ops {

// The three products of a linear layer whose weight is [outputs, inputs].
enum class MatmulForm : uint8_t {
  kABt,  // a [m, k], b [n, k]: forward
  kAB,   // a [m, k], b [k, n]: the input's gradient
  kAtB,  // a [k, m], b [k, n]: the weight's gradient
};

// out [m, n] (+)= scale * product + bias, summed in fp32. `out` has the inputs' type, or is fp32.
//
// With `groups`, the rows of `a` are cut into runs, some perhaps empty, and each run has a weight
// of its own. The weights are stacked by rows: in `b`, or for kAtB in `out`. There is no bias,
// and `out` is fp32 for kAtB alone.
//
// In fp8, `b` is e4m3 and `a` either type, each with its scale. The form is kABt, k and n are
// multiples of 16, and `out` is bf16 or fp32.
struct Matmul {
  MatmulForm form = MatmulForm::kABt;
  Tensor a, b, out;
  Tensor bias;    // Optional, [1, n] in out's type.
  Tensor groups;  // Optional, int32 [1, count + 1]: from 0 to a.rows.
  float scale = 1;
  bool accumulate = false;
  Tensor a_scale, b_scale;  // fp32 [1, 1]

  int64_t group_count() const { return groups ? groups.cols - 1 : 1; }
  // The plain product of one group, whose rows are [begin, end).
  Matmul group(int64_t index, int64_t begin, int64_t end) const;
  int64_t depth() const { return form == MatmulForm::kAtB ? a.rows : a.cols; }  // k
  Signature signature();
};

}  // namespace weft::ops
