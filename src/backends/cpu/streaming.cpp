#include "backends/cpu/streaming.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/streaming.cpp"
#include <hwy/foreach_target.h>  // Includes this file again for each vector unit.
// This comes after it.
#include <hwy/highway.h>

#undef WEFT_AVX512
#define WEFT_AVX512 (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)
// A tile's sums stay in registers only if the loops and the lambdas that touch them disappear.
#define WEFT_UNROLLED _Pragma("GCC unroll 8")
#define WEFT_INLINED HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
constexpr hn::ScalableTag<float> kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
using Vector = hn::Vec<decltype(kFloats)>;

// A tile has four sums in each of its rows, and as many rows as the registers hold.
constexpr int kTileCols = 4;
constexpr int kTileRows = WEFT_AVX512 || HWY_ARCH_ARM_A64 ? 6 : 3;

// The first `count` values, and zeros after them.
template <class Tag, class T>
HWY_INLINE hn::Vec<Tag> load_first(Tag d, const T* values, int64_t count) {
  const auto* lanes = reinterpret_cast<const hn::TFromD<Tag>*>(values);
  if (count == static_cast<int64_t>(hn::MaxLanes(d))) return hn::LoadU(d, lanes);
#if WEFT_AVX512
  return hn::MaskedLoad(hn::FirstN(d, count), d, lanes);
#else
  hn::TFromD<Tag> padded[hn::MaxLanes(Tag())] = {};
  std::memcpy(padded, lanes, count * sizeof(T));
  return hn::LoadU(d, padded);
#endif
}

// A copy of a size that the compiler knows takes no call.
template <int64_t N>
HWY_INLINE void copy_first(const float (&values)[N], int64_t count, float* to) {
  if (count == N) {
    std::memcpy(to, values, sizeof(values));
  } else {
    for (int64_t i = 0; i < N && i < count; ++i) to[i] = values[i];
  }
}

// How to multiply fp32 by fp32 or bf16, which is widened as it is loaded.
template <class T>
struct Widening {
  using A = float;
  using B = T;
  static constexpr int64_t kStep = kLanes;

  static HWY_INLINE Vector load(const float* values, int64_t count) {
    return load_first(kFloats, values, count);
  }
  static HWY_INLINE Vector load(const BFloat16* values, int64_t count) {
    const auto bits = load_first(hn::Rebind<uint16_t, decltype(kFloats)>(), values, count);
    const auto wide = hn::PromoteTo(hn::RebindToUnsigned<decltype(kFloats)>(), bits);
    return hn::BitCast(kFloats, hn::ShiftLeft<16>(wide));
  }
  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    return hn::MulAdd(a, b, sum);
  }
};

#if WEFT_AVX512
// With AVX512-BF16, each lane multiplies two pairs of bf16. Highway 1.0 lacks the instruction.
struct Pairs {
  using A = BFloat16;
  using B = BFloat16;
  static constexpr int64_t kStep = 2 * kLanes;

  static HWY_INLINE Vector load(const BFloat16* values, int64_t count) {
    return hn::BitCast(kFloats, load_first(hn::ScalableTag<uint16_t>(), values, count));
  }
  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};
#endif

// The processor's own prefetching loses track of several short rows, and stops while the later
// tiles of `a` reuse them. This asks for memory at an even pace instead, a little with each step.
struct Prefetcher {
  const char* next;
  int64_t pace;  // Bytes for each of a step's four loads of `b`.

  // For loads of `bytes` each, which every tile of `rows` rows repeats.
  Prefetcher(const void* first, int64_t bytes, int64_t rows)
      : next(static_cast<const char*>(first)), pace(ceil_div(bytes, ceil_div(rows, kTileRows))) {}

  HWY_INLINE void step() {
    WEFT_UNROLLED
    for (int i = 0; i < kTileCols; ++i) __builtin_prefetch(next + i * pace);
    next += kTileCols * pace;
  }
};

// Calls visit.operator()<rows>(first) for tiles that cover `count` rows, and are about equally
// high.
template <int kRows = kTileRows, class Visitor>
HWY_INLINE void for_each_row_tile(int64_t first, int64_t count, const Visitor& visit) {
  for (; count > 0 && ceil_div(count, ceil_div(count, kTileRows)) == kRows; count -= kRows) {
    visit.template operator()<kRows>(first);
    first += kRows;
  }
  if constexpr (kRows > 1) for_each_row_tile<kRows - 1>(first, count, visit);
}

#if HWY_TARGET != HWY_SCALAR
template <class Tag>
HWY_INLINE auto add_blocks(Tag /*d*/, hn::Vec<Tag> x) {
  if constexpr (hn::MaxLanes(Tag()) == kTileCols) {
    return x;
  } else {
    const hn::Half<Tag> half;
    return add_blocks(half, hn::Add(hn::LowerHalf(half, x), hn::UpperHalf(half, x)));
  }
}
#endif

// totals[i] = the sum of the lanes of x[i]. The four share their shuffles.
HWY_INLINE void add_lanes(const Vector (&x)[kTileCols], float* totals) {
#if HWY_TARGET == HWY_SCALAR
  for (int i = 0; i < kTileCols; ++i) totals[i] = hn::GetLane(x[i]);
#else
  const auto merge = [](Vector left, Vector right) HWY_ATTR {
    return hn::Add(hn::InterleaveLower(kFloats, left, right),
                   hn::InterleaveUpper(kFloats, left, right));
  };
  const Vector blocks = merge(merge(x[0], x[2]), merge(x[1], x[3]));
  hn::StoreU(add_blocks(kFloats, blocks), hn::Full128<float>(), totals);
#endif
}

// sums[r][c] += left(r) * right(c). In this order, it needs just one register beside the tile's.
template <class Types, int kRows, class Left, class Right>
HWY_INLINE void add_outer_product(Vector (&sums)[kRows][kTileCols], const Left& left,
                                  const Right& right) {
  Vector lefts[kRows];
  WEFT_UNROLLED
  for (int r = 0; r < kRows; ++r) lefts[r] = left(r);
  WEFT_UNROLLED
  for (int c = 0; c < kTileCols; ++c) {
    const Vector x = right(c);
    WEFT_UNROLLED
    for (int r = 0; r < kRows; ++r) sums[r][c] = Types::multiply_add(lefts[r], x, sums[r][c]);
  }
}

// The dot products of kRows rows of `a`, from `top` on, with four of `b`, from `left` on.
template <class Types, int kRows>
HWY_NOINLINE void dot_tile(std::span<const Factors> terms, const Tensor& out, int64_t top,
                           int64_t left, Prefetcher& shared_prefetcher) {
  Prefetcher prefetcher = shared_prefetcher;
  float* corner = out.row<float>(top) + left;
  const int64_t out_stride = out.stride, cols = std::min<int64_t>(kTileCols, out.cols - left);
  Vector sums[kRows][kTileCols];
  WEFT_UNROLLED
  for (int r = 0; r < kRows; ++r) {
    WEFT_UNROLLED
    for (int c = 0; c < kTileCols; ++c) sums[r][c] = hn::Zero(kFloats);
  }
  for (const Factors& term : terms) {
    const auto* a = term.a.row<typename Types::A>(top);
    const int64_t stride = term.a.stride, k = term.a.cols;
    const typename Types::B* b[kTileCols];
    WEFT_UNROLLED
    for (int c = 0; c < kTileCols; ++c)
      b[c] = term.b.row<typename Types::B>(left + std::min<int64_t>(c, cols - 1));
    const auto step = [&](int64_t at, int64_t count) WEFT_INLINED {
      add_outer_product<Types>(
          sums, [&](int r) WEFT_INLINED { return Types::load(a + r * stride + at, count); },
          [&](int c) WEFT_INLINED { return Types::load(b[c] + at, count); });
    };
    int64_t at = 0;
    for (; at + Types::kStep <= k; at += Types::kStep) {
      prefetcher.step();
      step(at, Types::kStep);
    }
    if (at < k) step(at, k % Types::kStep);
  }
  shared_prefetcher = prefetcher;
  WEFT_UNROLLED
  for (int r = 0; r < kRows; ++r) {
    float totals[kTileCols];
    add_lanes(sums[r], totals);
    copy_first(totals, cols, corner + r * out_stride);
  }
}

template <class Types>
void dot_tiles(std::span<const Factors> terms, const Tensor& out, const void* ahead) {
  using B = typename Types::B;
  for (int64_t left = 0; left < out.cols; left += kTileCols) {
    Prefetcher prefetcher(static_cast<const B*>(ahead) + left * terms[0].b.stride,
                          Types::kStep * sizeof(B), out.rows);
    for_each_row_tile(0, out.rows, [&]<int kRows>(int64_t top) HWY_ATTR {
      dot_tile<Types, kRows>(terms, out, top, left, prefetcher);
    });
  }
}

void multiply_transposed(std::span<const Factors> terms, const Tensor& out, const void* ahead) {
#if WEFT_AVX512
  if (terms[0].a.dtype == DType::kBF16) return dot_tiles<Pairs>(terms, out, ahead);
#endif
  if (terms[0].b.dtype == DType::kBF16) return dot_tiles<Widening<BFloat16>>(terms, out, ahead);
  dot_tiles<Widening<float>>(terms, out, ahead);
}

// Adds to four vectors, from the column `left` on, in each of kRows rows of `out`. Unless the tile
// is whole, the rows end sooner.
template <class T, int kRows, bool kIsWhole>
HWY_NOINLINE void product_tile(const Tensor& a, const Tensor& b, const Tensor& out, int64_t top,
                               int64_t left, Prefetcher& shared_prefetcher) {
  Prefetcher prefetcher = shared_prefetcher;
  const int64_t cols = kIsWhole ? kTileCols * kLanes : out.cols - left;
  const auto load = [&](const auto* row, int c) WEFT_INLINED {
    const int64_t count = std::clamp<int64_t>(cols - c * kLanes, 0, kLanes);
    return Widening<T>::load(row + left + c * kLanes, count);
  };
  Vector sums[kRows][kTileCols];
  WEFT_UNROLLED
  for (int r = 0; r < kRows; ++r) {
    WEFT_UNROLLED
    for (int c = 0; c < kTileCols; ++c) sums[r][c] = load(out.row<float>(top + r), c);
  }
  for (int64_t i = 0; i < b.rows; ++i) {
    prefetcher.step();
    add_outer_product<Widening<T>>(
        sums, [&](int r) WEFT_INLINED { return hn::Set(kFloats, a.row<float>(top + r)[i]); },
        [&](int c) WEFT_INLINED { return load(b.row<T>(i), c); });
  }
  shared_prefetcher = prefetcher;
  WEFT_UNROLLED
  for (int r = 0; r < kRows; ++r) {
    float row[kTileCols * kLanes];
    WEFT_UNROLLED
    for (int c = 0; c < kTileCols; ++c) hn::StoreU(sums[r][c], kFloats, row + c * kLanes);
    copy_first(row, cols, out.row<float>(top + r) + left);
  }
}

template <class T>
void product_tiles(const Tensor& a, const Tensor& b, const Tensor& out, const void* ahead) {
  constexpr int64_t kWidth = kTileCols * kLanes;
  Prefetcher prefetcher(ahead, kLanes * sizeof(T), out.rows);
  int64_t left = 0;
  for (; left + kWidth <= out.cols; left += kWidth) {
    for_each_row_tile(0, out.rows, [&]<int kRows>(int64_t top) HWY_ATTR {
      product_tile<T, kRows, true>(a, b, out, top, left, prefetcher);
    });
  }
  for (int64_t row = 0; left < out.cols && row < out.rows; ++row)
    product_tile<T, 1, false>(a, b, out, row, left, prefetcher);
}

void add_product(const Tensor& a, const Tensor& b, const Tensor& out, const void* ahead) {
  if (b.dtype == DType::kBF16) return product_tiles<BFloat16>(a, b, out, ahead);
  product_tiles<float>(a, b, out, ahead);
}

}  // namespace

Streaming streaming_table() {
  return {multiply_transposed, add_product, WEFT_AVX512 && has_bf16_matmuls()};
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace weft::cpu {

HWY_EXPORT(streaming_table);

const Streaming& streaming() {
  static const Streaming kBest = HWY_DYNAMIC_DISPATCH(streaming_table)();
  return kBest;
}

}  // namespace weft::cpu
#endif
