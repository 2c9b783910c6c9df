#include "backends/cpu/vectors.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/vectors.cpp"
#include <hwy/foreach_target.h>  // Includes this file again for each vector unit.
// These come after it.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
constexpr hn::ScalableTag<float> kFull;
constexpr hn::CappedTag<float, 1> kSingle;

// Calls visit(tag, i) on whole vectors, then on the single values that are left.
template <class Visitor>
HWY_INLINE void for_each_vector(int64_t n, const Visitor& visit) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(kFull));
  int64_t i = 0;
  for (; i + lanes <= n; i += lanes) visit(kFull, i);
  for (; i < n; ++i) visit(kSingle, i);
}

// The sum of term(tag, i). Short runs are added in fp32 and their totals in double, so the error
// doesn't grow with n.
template <class Term>
HWY_INLINE float sum_of(int64_t n, const Term& term) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(kFull));
  double total = 0;
  int64_t i = 0;
  while (i + 2 * lanes <= n) {
    auto even = hn::Zero(kFull);
    auto odd = even;
    for (const int64_t end = std::min(n, i + 1024); i + 2 * lanes <= end; i += 2 * lanes) {
      even = hn::Add(even, term(kFull, i));
      odd = hn::Add(odd, term(kFull, i + lanes));
    }
    total += hn::GetLane(hn::SumOfLanes(kFull, hn::Add(even, odd)));
  }
  for (; i < n; ++i) total += hn::GetLane(term(kSingle, i));
  return static_cast<float>(total);
}

// Gives 0 rather than a result so small that it, or a product with it, would be subnormal and
// slow. A NaN stays one.
template <class Tag, class Vector>
HWY_INLINE Vector exp_of(Tag d, Vector x) {
  const Vector least = hn::Set(d, -60.0F);
  const Vector result = hn::Exp(d, hn::Min(hn::Max(x, least), hn::Set(d, 80.0F)));
  return hn::IfThenElse(hn::IsNaN(x), x, hn::IfThenZeroElse(hn::Lt(x, least), result));
}

void to_fp32(const BFloat16* in, float* out, int64_t n) {
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) out[i] = in[i];
}

void to_bf16(const float* in, BFloat16* out, int64_t n) {
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) out[i].bits = BFloat16::bits_of(in[i]);
}

float sum(const float* x, int64_t n) {
  return sum_of(n, [&](auto d, int64_t i) HWY_ATTR { return hn::LoadU(d, x + i); });
}

float largest(const float* x, int64_t n) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(kFull));
  const auto lowest = hn::Set(kFull, -HUGE_VALF);
  auto most = lowest;
  int64_t i = 0;
  for (; i + lanes <= n; i += lanes) {
    const auto values = hn::LoadU(kFull, x + i);
    most = hn::Max(most, hn::IfThenElse(hn::IsNaN(values), lowest, values));
  }
  float result = hn::GetLane(hn::MaxOfLanes(kFull, most));
  for (; i < n; ++i) result = std::max(result, x[i]);
  return result;
}

float dot(const float* x, const float* y, int64_t n) {
  return sum_of(n, [&](auto d, int64_t i)
                       HWY_ATTR { return hn::Mul(hn::LoadU(d, x + i), hn::LoadU(d, y + i)); });
}

void affine(const float* x, float scale, float shift, float* out, int64_t n) {
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) out[i] = x[i] * scale + shift;
}

void add_scaled(const float* x, float scale, float* out, int64_t n) {
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) out[i] += x[i] * scale;
}

void multiply(const float* x, const float* y, float* out, int64_t n) {
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) out[i] = x[i] * y[i];
}

void add_product(const float* x, const float* y, float* out, int64_t n) {
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) out[i] += x[i] * y[i];
}

float exponentials(const float* x, float shift, float* out, int64_t n) {
  return sum_of(n, [&](auto d, int64_t i) HWY_ATTR {
    const auto result = exp_of(d, hn::Sub(hn::LoadU(d, x + i), hn::Set(d, shift)));
    hn::StoreU(result, d, out + i);
    return result;
  });
}

// The shared formulas, around one vector pass for the sigmoid.
template <ops::Nonlinearity kKind>
void activate_as(const float* x, float* values, float* slopes, int64_t n) {
  constexpr int64_t kRun = 256;
  float gates[kRun];
  float unwanted[kRun];
  for (int64_t start = 0; start < n; start += kRun) {
    const int64_t count = std::min(kRun, n - start);
    float* run_slopes = slopes != nullptr ? slopes + start : unwanted;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) gates[i] = ops::gate_argument(kKind, x[start + i]);
    for_each_vector(count, [&](auto d, int64_t i) HWY_ATTR {
      const auto one = hn::Set(d, 1.0F);
      const auto rest = exp_of(d, hn::Neg(hn::LoadU(d, gates + i)));
      hn::StoreU(hn::Div(one, hn::Add(one, rest)), d, gates + i);
    });
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const float in = x[start + i];
      values[start + i] = ops::activation_value(kKind, in, gates[i]);
      run_slopes[i] = ops::activation_slope(kKind, in, gates[i]);
    }
  }
}

void activate(ops::Nonlinearity kind, const float* x, float* values, float* slopes, int64_t n) {
  ops::with_nonlinearity(kind, [&](auto known) { activate_as<known.value>(x, values, slopes, n); });
}

void up_factors(ops::Nonlinearity kind, const float* up, float* values, float* slopes, int64_t n) {
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) values[i] = ops::up_value(kind, up[i]);
  if (slopes == nullptr) return;
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) slopes[i] = ops::up_slope(kind, up[i]);
}

void keep_from_zero(float* x, int64_t n) {
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) x[i] = ops::away_from_zero(x[i]);
}

void divide(const float* x, const float* y, float* out, int64_t n) {
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) out[i] = x[i] / y[i];
}

void soft_cap(float cap, const float* x, float* values, float* slopes, int64_t n) {
  for_each_vector(n, [&](auto d, int64_t i) HWY_ATTR {
    const auto ratio = hn::Div(hn::LoadU(d, x + i), hn::Set(d, cap));
    const auto unit = hn::IfThenElse(hn::IsNaN(ratio), ratio, hn::Tanh(d, ratio));
    hn::StoreU(hn::Mul(unit, hn::Set(d, cap)), d, values + i);
    hn::StoreU(hn::NegMulAdd(unit, unit, hn::Set(d, 1.0F)), d, slopes + i);
  });
}

int64_t keep_between(const float* x, float low, float high, float* out, int64_t n) {
  int64_t count = 0, i = 0;
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3  // Elsewhere, Compress is slower than the loop below.
  for (const auto lanes = static_cast<int64_t>(hn::Lanes(kFull)); i + lanes <= n; i += lanes) {
    const auto values = hn::LoadU(kFull, x + i);
    const auto kept =
        hn::And(hn::Gt(values, hn::Set(kFull, low)), hn::Lt(values, hn::Set(kFull, high)));
    hn::StoreU(hn::Compress(values, kept), kFull, out + count);
    count += static_cast<int64_t>(hn::CountTrue(kFull, kept));
  }
#endif
  for (; i < n; ++i) {
    const float value = out[count] = x[i];
    count += static_cast<int>(value > low) & static_cast<int>(value < high);
  }
  return count;
}

void gumbel_scores(const float* x, float lowest, float temperature, RandomKey key, int64_t first,
                   float* out, int64_t n) {
#pragma omp simd
  for (int64_t i = 0; i < n; ++i)
    out[i] =
        (static_cast<float>(static_cast<int32_t>(key.bits(first + i) >> 41)) + 0.5F) * 0x1p-23F;
  for_each_vector(n, [&](auto d, int64_t i) HWY_ATTR {
    const auto logits = hn::LoadU(d, x + i);
    const auto noise = hn::Neg(hn::Log(d, hn::Neg(hn::Log(d, hn::LoadU(d, out + i)))));
    const auto scores = hn::Add(hn::Div(logits, hn::Set(d, temperature)), noise);
    const auto kept = hn::Ge(logits, hn::Set(d, lowest));
    hn::StoreU(hn::IfThenElse(kept, scores, hn::Set(d, -HUGE_VALF)), d, out + i);
  });
}

void adamw(const ops::AdamWRule& rule, float* grad, float* weights, float* mean, float* variance,
           int64_t n) {
  const ops::AdamWRule local = rule;
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) {
    local.apply(grad[i], weights[i], mean[i], variance[i]);
    grad[i] = 0;
  }
}

// The sums of 4 rows by 2 vectors stay in registers, and a strip of b in the L1 cache.
void add_matmul(const double* a, const double* b, int64_t pitch, double* sums, int64_t m, int64_t n,
                int64_t k) {
  const hn::CappedTag<double, 8> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  for (int64_t col = 0; col < n; col += 2 * lanes) {
    for (int64_t top = 0; top < m; top += 4) {
      const auto place = [&](int i) { return sums + (top + i / 2) * n + col + i % 2 * lanes; };
      hn::Vec<decltype(d)> own[8];
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) own[i] = hn::LoadU(d, place(i));
      for (int64_t at = 0; at < k; ++at) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) {
          own[i] = hn::MulAdd(hn::Set(d, a[(top + i / 2) * k + at]),
                              hn::LoadU(d, b + at * pitch + col + i % 2 * lanes), own[i]);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) hn::StoreU(own[i], d, place(i));
    }
  }
}

}  // namespace

Vectors table() {
  return {hwy::TargetName(HWY_TARGET),
          to_fp32,
          to_bf16,
          sum,
          largest,
          dot,
          affine,
          add_scaled,
          multiply,
          add_product,
          exponentials,
          activate,
          up_factors,
          keep_from_zero,
          divide,
          soft_cap,
          keep_between,
          gumbel_scores,
          adamw,
          add_matmul};
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace weft::cpu {

HWY_EXPORT(table);

const Vectors& vectors() {
  static const Vectors kBest = HWY_DYNAMIC_DISPATCH(table)();
  return kBest;
}

}  // namespace weft::cpu
#endif
