#include <algorithm>
#include <oneapi/dnnl/dnnl.hpp>

#include "backends/cpu/gemm.h"
#include "backends/cpu/overrides.h"
#include "core/error.h"

namespace weft::cpu {
namespace {

using dnnl::memory;
using enum ops::Number;

bool processor_has(dnnl::cpu_isa isa) {
  static const auto kPresent = static_cast<unsigned>(dnnl::get_effective_cpu_isa());
  return (kPresent & static_cast<unsigned>(isa)) == static_cast<unsigned>(isa);
}

char letter_of(const ops::Operand& x) { return x.transposed ? 'T' : 'N'; }

void require(const ops::Gemm& g, dnnl_status_t status) {
  if (status != dnnl_success)
    fail("oneDNN could not multiply {} × {} by {} × {}", g.m, g.k, g.k, g.n);
}

void sgemm(const ops::Gemm& g) {
  require(g, dnnl_sgemm(letter_of(g.a), letter_of(g.b), g.m, g.n, g.k,
                        static_cast<float>(g.alpha.re), static_cast<const float*>(g.a.first),
                        g.a.ld, static_cast<const float*>(g.b.first), g.b.ld,
                        static_cast<float>(g.beta.re), static_cast<float*>(g.c.first), g.c.ld));
}

constexpr int64_t kPanel = 64;  // Columns.

// Without AVX-512, oneDNN reads B where it lies if 1/m + 1/n reaches 0.0038. Rows that are a
// multiple of 2 KiB apart then share a few cache sets, which halves the speed.
bool thrashes_cache(const ops::Gemm& g) {
  return !processor_has(dnnl::cpu_isa::avx512_core) && !g.b.transposed && g.b.ld % 512 == 0 &&
         1.0 / g.m + 1.0 / g.n >= 0.0038;
}

// Each thread copies some of B's columns together, and multiplies by those.
void sgemm_by_panels(const ops::Gemm& g) {
  parallel_for(g.n, kPanel, [&](int64_t begin, int64_t end) {
    const Tensor panel = Tensor::on_host(DType::kF32, g.k, end - begin);
    for (int64_t r = 0; r < g.k; ++r) {
      std::copy_n(static_cast<const float*>(g.b.first) + r * g.b.ld + begin, panel.cols,
                  panel.row<float>(r));
    }
    ops::Gemm part = g;
    part.n = panel.cols;
    part.b = {panel.data(), panel.stride};
    part.c.first = static_cast<float*>(g.c.first) + begin;
    sgemm(part);
  });
}

void multiply_fp32(const ops::Gemm& g) {
  // Fewer rows don't repay the copy, and more rows of A are too many to read for each panel.
  const bool suits_panels = g.m >= 64 && g.m <= 512 && g.n >= kPanel * thread_count();
  !g.vendor_only&& suits_panels&& thrashes_cache(g) ? sgemm_by_panels(g) : sgemm(g);
  auto* c = static_cast<float*>(g.c.first);
  if (g.bias == nullptr) return;
  parallel_rows(Tensor::borrow(c, DType::kF32, g.m, g.n), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      vectors().add_scaled(static_cast<const float*>(g.bias), 1, c + r * g.c.ld, g.n);
    }
  });
}

// The sums are left in C as int32, and then finished where they lie.
void multiply_int8(const ops::Gemm& g) {
  const int32_t no_offset = 0;
  require(g, dnnl_gemm_s8s8s32(letter_of(g.a), letter_of(g.b), 'F', g.m, g.n, g.k, 1,
                               static_cast<const int8_t*>(g.a.first), g.a.ld, 0,
                               static_cast<const int8_t*>(g.b.first), g.b.ld, 0, 0,
                               static_cast<int32_t*>(g.c.first), g.c.ld, &no_offset));
  if (g.out == kI32 && g.alpha.is(1)) return;
  const auto finish = [](const auto& typed) {
    parallel_for(typed.m, ceil_div(1 << 14, typed.n), [&](int64_t begin, int64_t end) {
      for (int64_t r = begin; r < end; ++r) {
        for (int64_t c = 0; c < typed.n; ++c) typed.finish_in_place(r, c);
      }
    });
  };
  return g.out == kI32 ? finish(ops::TypedGemm<int8_t, int32_t>(g))
                       : finish(ops::TypedGemm<int8_t, float>(g));
}

memory wrap(const dnnl::engine& engine, const ops::Operand& x, ops::Number number, int64_t rows,
            int64_t cols) {
  const auto type = number == kBF16 ? memory::data_type::bf16 : memory::data_type::f32;
  return {memory::desc({rows, cols}, type, memory::dims{x.row_step(), x.col_step()}), engine,
          x.first};
}

// oneDNN keeps the kernels that it generates, so asking again for a shape is cheap.
void multiply_bf16(const ops::Gemm& g) {
  static const dnnl::engine kEngine(dnnl::engine::kind::cpu, 0);
  std::unordered_map<int, memory> arguments = {
      {DNNL_ARG_SRC, wrap(kEngine, g.a, g.in, g.m, g.k)},
      {DNNL_ARG_WEIGHTS, wrap(kEngine, g.b, g.in, g.k, g.n)},
      {DNNL_ARG_DST, wrap(kEngine, g.c, g.out, g.m, g.n)}};
  if (g.bias != nullptr)
    arguments[DNNL_ARG_BIAS] = wrap(kEngine, {const_cast<void*>(g.bias), g.n}, g.out, 1, g.n);
  const auto layout = [&](int which) {
    return arguments.contains(which) ? arguments[which].get_desc() : memory::desc();
  };
  const auto alpha = static_cast<float>(g.alpha.re);
  dnnl::post_ops after;
#if DNNL_VERSION_MAJOR >= 3
  if (alpha != 1) after.append_eltwise(dnnl::algorithm::eltwise_linear, alpha, 0);
#else
  if (alpha != 1) after.append_eltwise(1, dnnl::algorithm::eltwise_linear, alpha, 0);
#endif
  if (!g.beta.is(0)) after.append_sum(static_cast<float>(g.beta.re));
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

}  // namespace

bool has_bf16_matmuls() { return processor_has(dnnl::cpu_isa::avx512_core_bf16); }
bool has_matrix_unit() { return processor_has(dnnl::cpu_isa::avx512_core_amx); }

// Without VNNI, oneDNN adds int8 products in pairs that saturate at 16 bits.
bool onednn_has(ops::Number in) {
  return in == kF32 || (in == kBF16 && has_bf16_matmuls()) ||
         (in == kI8 && processor_has(dnnl::cpu_isa::avx512_core_vnni));
}

void multiply_with_onednn(const ops::Gemm& gemm) {
  if (gemm.in == kI8) return multiply_int8(gemm);
  return gemm.in == kF32 ? multiply_fp32(gemm) : multiply_bf16(gemm);
}

}  // namespace weft::cpu
