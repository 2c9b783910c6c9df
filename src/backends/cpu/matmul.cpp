#include <algorithm>

#include "backends/cpu/gemm.h"
#include "backends/cpu/overrides.h"
#include "backends/cpu/streaming.h"
#include "backends/cpu/unpacking.h"
#include "core/units.h"

namespace weft::cpu {
namespace {

using enum ops::MatmulForm;

// This many rows are always few. oneDNN first copies a weight into a layout of its own, which
// takes many rows to repay, and fewer with a matrix unit.
int64_t always_few(DType dtype) { return dtype == DType::kBF16 && has_matrix_unit() ? 16 : 32; }

// Whether each weight meets so few rows that streaming it past them is fastest. Those rows are read
// again and again, so they must fit in a core's L2 cache.
bool has_few_rows(const ops::Matmul& op) {
  if (op.form != kABt || is_fp8(op.a.dtype)) return false;
  int64_t rows = op.groups ? 0 : op.a.rows;
  for (int64_t g = 1; g < op.groups.cols; ++g)
    rows = std::max<int64_t>(rows, op.groups.data<int32_t>()[g] - op.groups.data<int32_t>()[g - 1]);
  const int64_t least = always_few(op.a.dtype);
  return rows <= least || (rows <= 4 * least && rows * op.a.cols * 4 <= 512 * kKiB);
}

// The rows as the streaming kernels take them.
Tensor left_factor(const Tensor& rows) {
  if (!rows || rows.dtype == DType::kF32 || streaming().has_bf16_dots) return rows;
  Tensor wide = Tensor::on_host(DType::kF32, rows.rows, rows.cols);
  for (int64_t r = 0; r < rows.rows; ++r)
    vectors().to_fp32(rows.row<BFloat16>(r), wide.row<float>(r), rows.cols);
  return wide;
}

// A matmul of few rows, with LoRA's term or a packed weight if it has one.
struct FewRows {
  ops::Matmul op;
  Factors lora;
  const ops::PackedMatmul* packed = nullptr;
  int64_t first_row = 0;  // Of this group's, in the packed weight.
};

// sums = the products with the weight's rows from `left` on.
void stream_weight(const FewRows& work, int64_t left, const Tensor& sums) {
  constexpr int64_t kAhead = 8;  // Rows of the weight.
  const Tensor& b = work.op.b;
  const Factors& lora = work.lora;
  const Factors terms[] = {{work.op.a, b.slice_rows(left, sums.cols)},
                           {lora.a, lora.b ? lora.b.slice_rows(left, sums.cols) : Tensor()}};
  streaming().multiply_transposed(
      std::span(terms, lora.a ? 2 : 1), sums,
      terms[0].b.data<std::byte>() + kAhead * b.stride * size_of(b.dtype));
}

// The same for a packed weight. A few of its rows at a time are unpacked into the L1 cache.
void stream_packed(const FewRows& work, int64_t left, const Tensor& sums) {
  const ops::PackedWeight& weight = work.packed->weight;
  const DType dtype = work.packed->fused.matmul.a.dtype;
  const int64_t height = round_up(ceil_div(16 * kKiB, weight.cols * size_of(dtype)), 4);
  Factors strip{work.op.a, Tensor::on_host(dtype, height, weight.cols)};
  for (int64_t done = 0; done < sums.cols; done += height) {
    const int64_t row = work.first_row + left + done;
    strip.b.rows = std::min(height, sums.cols - done);
    unpack_rows(weight, row, strip.b);
    streaming().multiply_transposed({&strip, 1}, sums.slice_cols(done, strip.b.rows),
                                    weight.codes.row<int32_t>(row + strip.b.rows));
  }
}

// The columns [left, left + cols) of a matmul without groups.
void multiply_columns(const FewRows& work, int64_t left, int64_t cols) {
  const ops::Matmul& op = work.op;
  const Vectors& v = vectors();
  const Tensor sums = Tensor::on_host(DType::kF32, op.a.rows, cols);
  (work.packed != nullptr ? stream_packed : stream_weight)(work, left, sums);
  const Floats bias = op.bias ? floats_of(op.bias.slice_cols(left, cols)) : Floats();
  const Tensor columns = op.out.slice_cols(left, cols);
  RowBuffer out(columns);
  for (int64_t r = 0; r < sums.rows; ++r) {
    auto* row = sums.row<float>(r);
    if (op.scale != 1) v.affine(row, op.scale, 0, row, cols);
    if (op.bias) v.add_scaled(bias.data(), 1, row, cols);
    if (op.accumulate) v.add_scaled(out.load(r), 1, row, cols);
    out.store(r, row);
  }
}

// The threads share the columns of all groups, so a few chosen experts keep them all busy.
void multiply_few_rows(ops::Matmul op, Factors lora = {},
                       const ops::PackedMatmul* packed = nullptr) {
  op.a = left_factor(op.a);
  lora.a = left_factor(lora.a);
  const int64_t n = op.out.cols;
  std::vector<FewRows> groups;
  if (!op.groups) groups.push_back({op, lora, packed});
  for (int64_t g = 0; g + 1 < op.groups.cols; ++g) {
    const int64_t begin = op.groups.data<int32_t>()[g], end = op.groups.data<int32_t>()[g + 1];
    if (begin == end) continue;
    groups.push_back(
        {op.group(g, begin, end),
         lora.a ? Factors{lora.a.slice_rows(begin, end - begin), lora.b.slice_rows(g * n, n)}
                : Factors(),
         packed, g * n});
  }
  // Prefetching starts anew in each piece, so pieces are large, but a thread has several.
  const int64_t share = ceil_div(n * std::ssize(groups), 4 * int64_t{thread_count()});
  const int64_t worthwhile = ceil_div(1 << 14, op.a.cols * op.a.rows);
  const int64_t width = round_up(std::clamp<int64_t>(std::max(share, worthwhile), 16, 256), 4);
  const int64_t pieces = ceil_div(n, width);
  parallel_for(std::ssize(groups) * pieces, 1, [&](int64_t i, int64_t) {
    const int64_t left = i % pieces * width;
    multiply_columns(groups[i / pieces], left, std::min(width, n - left));
  });
}

void multiply_plain(const ops::Matmul& op) {
  if (op.out.rows == 0) return;  // An expert that no token chose.
  if (has_few_rows(op)) return multiply_few_rows(op);
  // In bf16, oneDNN generates and keeps a kernel for each shape, and a step may have any number of
  // rows. So it gets a round number of them, and the others are few.
  const bool generates = op.form == kABt && op.a.dtype == DType::kBF16 && has_bf16_matmuls();
  const int64_t rest = generates ? op.a.rows % always_few(op.a.dtype) : 0;
  if (rest == 0) {
    multiply(ops::Gemm::of(op));
    return;
  }
  multiply(ops::Gemm::of(op.group(0, 0, op.a.rows - rest)));
  multiply_few_rows(op.group(0, op.a.rows - rest, op.a.rows));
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
  if (has_few_rows(op)) return multiply_few_rows(op);
  // With enough experts, each thread takes whole ones.
  const int64_t count = op.group_count();
  parallel_for(count, count >= 2 * thread_count() ? 1 : count, [&](int64_t begin, int64_t end) {
    const int32_t* starts = op.groups.data<int32_t>();
    for (int64_t g = begin; g < end; ++g) multiply_plain(op.group(g, starts[g], starts[g + 1]));
  });
}

bool execute(const ops::FusedMatmul& op) {
  const auto* activation = std::get_if<ops::Activation>(&op.epilogue);
  const bool is_forward = op.lora_form == kABt && (activation != nullptr || !op.has_epilogue());
  if (!is_forward || op.matmul.scale != 1 || !has_few_rows(op.matmul)) return false;
  multiply_few_rows(op.matmul, {op.lora_a, op.lora_b});
  if (activation != nullptr) execute(*activation);
  return true;
}

bool execute(const ops::PackedMatmul& op) {
  if (op.fused.is_plain()) multiply_few_rows(op.fused.matmul, {}, &op);
  return op.fused.is_plain();
}

void execute(const ops::Unpack& op) {
  parallel_rows(op.out, [&](int64_t begin, int64_t end) {
    unpack_rows(op.weight, begin, op.out.slice_rows(begin, end - begin));
  });
}

}  // namespace weft::cpu
