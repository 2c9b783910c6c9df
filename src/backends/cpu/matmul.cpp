#include <oneapi/dnnl/dnnl.hpp>

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "core/error.h"

namespace weft::cpu {
namespace {

using enum ops::Product;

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

void multiply_fp32(const ops::Matmul& op) {
  multiply(op.form, op.scale, op.a, op.b, op.accumulate ? 1 : 0, op.out);
  if (!op.bias) return;
  parallel_rows(op.out, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      vectors().add_scaled(op.bias.data<float>(), 1, op.out.row<float>(r), op.out.cols);
    }
  });
}

Tensor widened(const Tensor& tensor, bool with_values = true) {
  if (!tensor || tensor.dtype == DType::kF32) return tensor;
  Tensor wide = Tensor::on_host(DType::kF32, tensor.rows, tensor.cols);
  if (with_values) execute(ops::Copy{tensor, wide});
  return wide;
}

// For processors without bf16 instructions. It goes in blocks, to bound the fp32 copies.
void multiply_widened(const ops::Matmul& op) {
  static constexpr int64_t kBlock = 2048;
  const auto part = [](const Tensor& tensor, bool by_rows, int64_t first) {
    return by_rows ? tensor.slice_rows(first, std::min(kBlock, tensor.rows - first))
                   : tensor.slice_cols(first, std::min(kBlock, tensor.cols - first));
  };
  for (int64_t row = 0; row < op.out.rows; row += kBlock) {
    ops::Matmul block = op;
    block.a = widened(part(op.a, op.form != kAtB, row));
    for (int64_t col = 0; col < op.out.cols; col += kBlock) {
      const Tensor out = part(part(op.out, true, row), false, col);
      block.b = widened(part(op.b, op.form == kABt, col));
      block.out = widened(out, op.accumulate);
      if (op.bias) block.bias = widened(part(op.bias, false, col));
      multiply_fp32(block);
      if (out.dtype != DType::kF32) execute(ops::Copy{block.out, out});
    }
  }
}

// oneDNN keeps the kernels that it generates, so asking again for a shape is cheap.
void multiply_bf16(const ops::Matmul& op) {
  using dnnl::memory;
  static const dnnl::engine kEngine(dnnl::engine::kind::cpu, 0);
  const auto wrap = [](const Tensor& t, bool transposed) {
    const auto type = t.dtype == DType::kF32 ? memory::data_type::f32 : memory::data_type::bf16;
    return memory(transposed ? memory::desc({t.cols, t.rows}, type, memory::dims{1, t.stride})
                             : memory::desc({t.rows, t.cols}, type, memory::dims{t.stride, 1}),
                  kEngine, t.data());
  };
  std::unordered_map<int, memory> arguments = {{DNNL_ARG_SRC, wrap(op.a, op.form == kAtB)},
                                               {DNNL_ARG_WEIGHTS, wrap(op.b, op.form == kABt)},
                                               {DNNL_ARG_DST, wrap(op.out, false)}};
  if (op.bias) arguments[DNNL_ARG_BIAS] = wrap(op.bias, false);
  const auto layout = [&](int which) {
    return arguments.contains(which) ? arguments[which].get_desc() : memory::desc();
  };
  dnnl::post_ops after;
#if DNNL_VERSION_MAJOR >= 3
  if (op.scale != 1) after.append_eltwise(dnnl::algorithm::eltwise_linear, op.scale, 0);
#else
  if (op.scale != 1) after.append_eltwise(1, dnnl::algorithm::eltwise_linear, op.scale, 0);
#endif
  if (op.accumulate) after.append_sum();
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(after);
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul::primitive_desc plan(kEngine, layout(DNNL_ARG_SRC), layout(DNNL_ARG_WEIGHTS),
                                          layout(DNNL_ARG_BIAS), layout(DNNL_ARG_DST), attributes);
#else
  const dnnl::matmul::primitive_desc plan(
      {layout(DNNL_ARG_SRC), layout(DNNL_ARG_WEIGHTS), layout(DNNL_ARG_BIAS), layout(DNNL_ARG_DST)},
      attributes, kEngine);
#endif
  dnnl::stream stream(kEngine);
  dnnl::matmul(plan).execute(stream, arguments);
  stream.wait();
}

void multiply_plain(const ops::Matmul& op) {
  if (op.a.rows == 0) {  // An expert that no token chose.
    if (op.form == kAtB && !op.accumulate) execute(ops::Fill{op.out});
  } else if (op.form == kABt && op.a.rows <= 4) {
    multiply_few_rows(op);
  } else if (op.a.dtype == DType::kF32) {
    multiply_fp32(op);
  } else if (has_bf16_products() && (op.scale == 1 || !op.bias)) {  // oneDNN would scale the bias.
    multiply_bf16(op);
  } else {
    multiply_widened(op);
  }
}

}  // namespace

bool has_bf16_products() {
  constexpr auto kNeeded = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  static const bool kHas =
      (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & kNeeded) == kNeeded;
  return kHas;
}

void multiply(ops::Product form, float alpha, const Tensor& a, const Tensor& b, float beta,
              const Tensor& out) {
  const dnnl_status_t status =
      dnnl_sgemm(form == kAtB ? 'T' : 'N', form == kABt ? 'T' : 'N', out.rows, out.cols,
                 form == kAtB ? a.rows : a.cols, alpha, a.data<float>(), a.stride, b.data<float>(),
                 b.stride, beta, out.data<float>(), out.stride);
  if (status != dnnl_success)
    fail("oneDNN could not multiply {} by {}", a.describe(), b.describe());
}

void execute(const ops::Matmul& op) {
  if (!op.groups) return multiply_plain(op);
  // With enough experts, each thread takes whole ones.
  const int64_t count = op.group_count();
  parallel_for(count, count >= 2 * thread_count() ? 1 : count, [&](int64_t begin, int64_t end) {
    const int32_t* starts = op.groups.data<int32_t>();
    for (int64_t g = begin; g < end; ++g) multiply_plain(op.group(g, starts[g], starts[g + 1]));
  });
}

}  // namespace weft::cpu
