#pragma once

// There is no portable matmul: every back end has its own.

#include "ops/signature.h"

namespace weft::ops {

// The three matmuls of a linear layer whose weight is [outputs, inputs].
enum class MatmulForm : uint8_t {
  kABt,  // a [m, k], b [n, k]: forward
  kAB,   // a [m, k], b [k, n]: the input's gradient
  kAtB,  // a [k, m], b [k, n]: the weight's gradient
};

// out [m, n] (+)= scale * a · b + bias, summed in fp32. `out` has the inputs' type, or is fp32.
//
// With `groups`, the rows of `a` are cut into runs, some perhaps empty, and each run has a weight
// and a bias of its own. The weights are stacked by rows: in `b`, or for kAtB in `out`, which is
// fp32 for that form alone.
//
// In fp8, `b` is e4m3 and `a` either type, each with its scale. The form is kABt, k and n are
// multiples of 16, and `out` is bf16 or fp32.
struct Matmul {
  MatmulForm form = MatmulForm::kABt;
  Tensor a, b, out;
  Tensor bias;    // Optional, in out's type: [1, n], or a row for each group.
  Tensor groups;  // Optional, int32 [1, count + 1]: from 0 to a.rows.
  float scale = 1;
  bool accumulate = false;
  Tensor a_scale, b_scale;  // fp32 [1, 1]

  int64_t group_count() const { return groups ? groups.cols - 1 : 1; }
  // The plain matmul of one group, whose rows are [begin, end).
  Matmul group(int64_t index, int64_t begin, int64_t end) const {
    const auto own_weight = [&](const Tensor& stack) {
      const int64_t rows = stack.rows / group_count();
      return stack.slice_rows(index * rows, rows);
    };
    const auto own_rows = [&](const Tensor& all) { return all.slice_rows(begin, end - begin); };
    const bool of_weights = form == MatmulForm::kAtB;
    return {.form = form,
            .a = own_rows(a),
            .b = of_weights ? own_rows(b) : own_weight(b),
            .out = of_weights ? own_weight(out) : own_rows(out),
            .bias = bias ? bias.slice_rows(index, 1) : Tensor(),
            .scale = scale,
            .accumulate = accumulate};
  }
  int64_t depth() const { return form == MatmulForm::kAtB ? a.rows : a.cols; }  // k
  Signature signature() {
    const bool of_weights = form == MatmulForm::kAtB;
    const int64_t m = of_weights ? a.cols : a.rows;
    const int64_t n = out.cols;
    const int64_t k = depth();
    const int64_t b_rows = (form == MatmulForm::kABt ? n : k) * (of_weights ? 1 : group_count());
    const int64_t out_rows = m * (of_weights ? group_count() : 1);
    const DType out_type = (groups ? of_weights : out.dtype == kF32) ? kF32 : storage_type(a.dtype);
    const bool in_fp8 = is_fp8(a.dtype);
    return {"matmul",
            {strided(like("a", a, kRead, a)),
             strided(shaped("b", b, kRead, in_fp8 ? kE4M3 : a.dtype, b_rows,
                            form == MatmulForm::kABt ? k : n)),
             optional(shaped("bias", bias, kRead, out_type, group_count(), n)),
             optional(indices("groups", groups, groups.cols)),
             optional(shaped("a_scale", a_scale, kRead, kF32, 1, 1), in_fp8),
             optional(shaped("b_scale", b_scale, kRead, kF32, 1, 1), in_fp8),
             strided(shaped("out", out, written(accumulate), out_type, out_rows, n))},
            2 * static_cast<double>(m * n) * static_cast<double>(k)};
  }
};

}  // namespace weft::ops
