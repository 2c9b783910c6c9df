// Every matmul on this back end: oneDNN where it has the case, and otherwise by blocks.

#include "backends/cpu/gemm.h"

#include <algorithm>

#include "backends/cpu/overrides.h"

namespace weft::cpu {
namespace {

using enum ops::Number;

// Rows and columns of op(X), as they are stored.
Tensor block_of(const ops::Operand& x, ops::Number type, int64_t top, int64_t left, int64_t rows,
                int64_t cols) {
  const DType dtype = type == kF32 ? DType::kF32 : type == kBF16 ? DType::kBF16 : DType::kF16;
  const std::byte* first =
      static_cast<std::byte*>(x.first) + (top * x.row_step() + left * x.col_step()) * size_of(type);
  Tensor block =
      Tensor::borrow(first, dtype, x.transposed ? cols : rows, x.transposed ? rows : cols);
  block.stride = x.ld;
  return block;
}

void convert(const Tensor& from, const Tensor& to) {
  if (from.dtype == DType::kF16 || to.dtype == DType::kF16) return convert_on_host(from, to);
  parallel_rows(from, [&](int64_t begin, int64_t end) {
    RowBuffer in(from);
    RowBuffer out(to);
    for (int64_t r = begin; r < end; ++r) out.store(r, in.load(r));
  });
}

Tensor as_fp32(const Tensor& tensor, bool with_values = true) {
  if (tensor.dtype == DType::kF32) return tensor;
  Tensor copy = Tensor::on_host(DType::kF32, tensor.rows, tensor.cols);
  if (with_values) convert(tensor, copy);
  return copy;
}

// For 16-bit types that the processor can't multiply. Blocks bound the fp32 copies.
void multiply_in_fp32(const ops::Gemm& g) {
  constexpr int64_t kBlock = 2048;
  for (int64_t top = 0; top < g.m; top += kBlock) {
    const int64_t m = std::min(kBlock, g.m - top);
    const Tensor a = as_fp32(block_of(g.a, g.in, top, 0, m, g.k));
    for (int64_t left = 0; left < g.n; left += kBlock) {
      const int64_t n = std::min(kBlock, g.n - left);
      const Tensor b = as_fp32(block_of(g.b, g.in, 0, left, g.k, n));
      const Tensor out = block_of(g.c, g.out, top, left, m, n);
      const Tensor c = as_fp32(out, !g.beta.is(0));
      const Tensor bias =
          g.bias == nullptr
              ? Tensor()
              : as_fp32(block_of({const_cast<void*>(g.bias), g.n}, g.out, 0, left, 1, n));
      multiply_with_onednn({{m,
                             n,
                             g.k,
                             1,
                             {a.data(), a.stride, g.a.transposed},
                             {b.data(), b.stride, g.b.transposed},
                             {c.data(), c.stride},
                             bias.data()},
                            kF32,
                            kF32,
                            g.alpha,
                            g.beta});
      if (g.out != kF32) convert(c, out);
    }
  }
}

constexpr int64_t kTile = 128;
constexpr int64_t kDepth = 256;

// sums [m, n] += a [m, kDepth] * b [kDepth, n], whose rows lie kDepth and kTile apart.
template <class T>
void add_matmul(const T* a, const T* b, T* sums, int64_t m, int64_t n, int64_t k) {
  for (int64_t r = 0; r < m; ++r) {
    T* row = sums + r * kTile;
    for (int64_t d = 0; d < k; d += 4) {  // Both are padded with zeros.
      const T *x = a + r * kDepth + d, *y = b + d * kTile;
      const T x0 = x[0], x1 = x[1], x2 = x[2], x3 = x[3];
#pragma omp simd
      for (int64_t c = 0; c < n; ++c) {
        row[c] = row[c] +
                 (x0 * y[c] + x1 * y[kTile + c] + x2 * y[2 * kTile + c] + x3 * y[3 * kTile + c]);
      }
    }
  }
}

// kDepth products of int8 sum to at most 2^22, so fp32 has each partial sum exactly.
void add_matmul(const float* a, const float* b, int64_t* sums, int64_t m, int64_t n, int64_t k) {
  Floats part(m * kTile);
  multiply_with_onednn({{m,
                         n,
                         k,
                         1,
                         {const_cast<float*>(a), kDepth},
                         {const_cast<float*>(b), kTile},
                         {part.data(), kTile}}});
  for (int64_t i = 0; i < m * kTile; ++i) sums[i] += static_cast<int32_t>(part[i]);
}

template <class Gemm>
void multiply_tile(const Gemm& g, int64_t top, int64_t left) {
  using Packed = std::conditional_t<sizeof(typename Gemm::In) == 1, float, typename Gemm::Factor>;
  const int64_t m = std::min(kTile, g.m - top), n = std::min(kTile, g.n - left);
  std::vector<Packed> a(m * kDepth), b(std::min(kDepth, round_up(g.k, 4)) * kTile);
  std::vector<typename Gemm::Sum> sums(m * kTile);
  for (int64_t first = 0; first < g.k; first += kDepth) {
    const int64_t k = std::min(kDepth, g.k - first);
    for (int64_t d = 0; d < round_up(k, 4); ++d) {
      for (int64_t r = 0; r < m; ++r)
        a[r * kDepth + d] = d < k ? Packed(Gemm::load(g.a, top + r, first + d)) : Packed{};
      for (int64_t c = 0; c < n; ++c)
        b[d * kTile + c] = d < k ? Packed(Gemm::load(g.b, first + d, left + c)) : Packed{};
    }
    add_matmul(a.data(), b.data(), sums.data(), m, n, k);
  }
  for (int64_t r = 0; r < m; ++r) {
    for (int64_t c = 0; c < n; ++c) g.store(top + r, left + c, sums[r * kTile + c]);
  }
}

void multiply_tiled(const ops::Gemm& gemm) {
  const int64_t across = ceil_div(gemm.n, kTile);
  parallel_for(ceil_div(gemm.m, kTile) * across, 1, [&](int64_t tile, int64_t) {
    ops::with_types(gemm, [&](const auto& g) {
      multiply_tile(g, tile / across * kTile, tile % across * kTile);
    });
  });
}

void multiply_one(const ops::Gemm& g) {
  // oneDNN would scale a bf16 matmul's bias too.
  const bool suits =
      g.in == kI8 ? g.sums_fit_in_c() : g.in == kF32 || g.alpha.is(1) || g.bias == nullptr;
  if (g.vendor_only || (g.k > 0 && suits && onednn_has(g.in))) return multiply_with_onednn(g);
  if (g.k > 0 && size_of(g.in) == 2) return multiply_in_fp32(g);
  multiply_tiled(g);
}

}  // namespace

bool multiply(const ops::Gemm& gemm) {
  if (gemm.vendor_only && (!onednn_has(gemm.in) || (gemm.in == kI8 && gemm.out == kF32)))
    return false;
  // With enough matmuls, each thread takes whole ones.
  const int64_t grain =
      gemm.count >= 2 * thread_count() ? ceil_div(1 << 14, gemm.m * gemm.n) : gemm.count;
  parallel_for(gemm.count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) multiply_one(gemm.single(i));
  });
  return true;
}

}  // namespace weft::cpu
