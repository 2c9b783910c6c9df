#include <algorithm>

#include "backends/cpu/gemm.h"
#include "backends/cpu/overrides.h"

namespace weft::cpu {
namespace {

using enum ops::MatmulForm;

// A few rows against a weight, as in generation: memory sets the pace, so each of the weight's rows
// is read once, in its own type.
void multiply_few_rows(const ops::Matmul& op) {
  const Floats a = floats_of(op.a);
  const Floats bias = floats_of(op.bias);
  parallel_for(op.b.rows, std::max<int64_t>(16, 65536 / op.b.cols),
               [&](int64_t begin, int64_t end) {
                 const Tensor columns = op.out.slice_cols(begin, end - begin);
                 Floats sums = op.accumulate ? floats_of(columns) : Floats(columns.size());
                 RowBuffer b(op.b);
                 for (int64_t c = begin; c < end; ++c) {
                   const float* weights = b.load(c);
                   for (int64_t r = 0; r < op.a.rows; ++r) {
                     sums[r * columns.cols + c - begin] +=
                         op.scale * vectors().dot(&a[r * op.a.cols], weights, op.a.cols) +
                         (op.bias ? bias[c] : 0);
                   }
                 }
                 RowBuffer out(columns);
                 for (int64_t r = 0; r < op.a.rows; ++r) out.store(r, &sums[r * columns.cols]);
               });
}

void multiply_plain(const ops::Matmul& op) {
  if (op.out.rows == 0) return;  // An expert that no token chose.
  if (op.form == kABt && op.a.rows <= 4) return multiply_few_rows(op);
  multiply(ops::Gemm::of(op));
}

// A processor has no fp8 matmuls, and bf16 holds their values exactly.
ops::Matmul in_bf16(ops::Matmul op) {
  op.a = converted(op.a, DType::kBF16);
  op.b = converted(op.b, DType::kBF16);
  op.scale *= *op.a_scale.data<float>() * *op.b_scale.data<float>();
  return op;
}

}  // namespace

void multiply(ops::MatmulForm form, float alpha, const Tensor& a, const Tensor& b, float beta,
              const Tensor& out) {
  multiply_with_onednn({{out.rows,
                         out.cols,
                         form == kAtB ? a.rows : a.cols,
                         1,
                         {a.data(), a.stride, form == kAtB},
                         {b.data(), b.stride, form == kABt},
                         {out.data(), out.stride}},
                        ops::Number::kF32,
                        ops::Number::kF32,
                        {alpha, 0},
                        {beta, 0}});
}

void execute(const ops::Matmul& op) {
  if (is_fp8(op.a.dtype)) return multiply_plain(in_bf16(op));
  if (!op.groups) return multiply_plain(op);
  // With enough experts, each thread takes whole ones.
  const int64_t count = op.group_count();
  parallel_for(count, count >= 2 * thread_count() ? 1 : count, [&](int64_t begin, int64_t end) {
    const int32_t* starts = op.groups.data<int32_t>();
    for (int64_t g = begin; g < end; ++g) multiply_plain(op.group(g, starts[g], starts[g + 1]));
  });
}

}  // namespace weft::cpu
