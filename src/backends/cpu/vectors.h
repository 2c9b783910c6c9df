#pragma once

// The inner loops, on runs of n floats. vectors.cpp is compiled once for each vector unit.

#include "core/random.h"
#include "ops/activation.h"
#include "ops/adamw.h"

namespace weft::cpu {

struct Vectors {
  const char* unit;  // "AVX2"

  void (*to_fp32)(const BFloat16* in, float* out, int64_t n);
  void (*to_bf16)(const float* in, BFloat16* out, int64_t n);

  float (*sum)(const float* x, int64_t n);
  float (*largest)(const float* x, int64_t n);  // A NaN counts as -infinity.
  float (*dot)(const float* x, const float* y, int64_t n);
  // out = x * scale + shift
  void (*affine)(const float* x, float scale, float shift, float* out, int64_t n);
  // out += x * scale
  void (*add_scaled)(const float* x, float scale, float* out, int64_t n);
  // out = x * y, and out += x * y
  void (*multiply)(const float* x, const float* y, float* out, int64_t n);
  void (*add_product)(const float* x, const float* y, float* out, int64_t n);
  // out = exp(x - shift), whose sum is returned. No x may exceed shift by much.
  float (*exponentials)(const float* x, float shift, float* out, int64_t n);
  // `slopes` may be null.
  void (*activate)(ops::Nonlinearity kind, const float* x, float* values, float* slopes, int64_t n);
  // The same for what a gated activation makes of `up`.
  void (*up_factors)(ops::Nonlinearity kind, const float* up, float* values, float* slopes,
                     int64_t n);
  // x = ops::away_from_zero(x)
  void (*keep_from_zero)(float* x, int64_t n);
  // out = x / y
  void (*divide)(const float* x, const float* y, float* out, int64_t n);
  // values = cap * tanh(x / cap), which may overwrite x.
  void (*soft_cap)(float cap, const float* x, float* values, float* slopes, int64_t n);
  // Copies the values with low < x < high, and returns how many. `out` has room for n, and may be
  // x.
  int64_t (*keep_between)(const float* x, float low, float high, float* out, int64_t n);
  // out[i] = x[i] / temperature + ops::gumbel_noise(key, first + i), or -infinity below `lowest`.
  void (*gumbel_scores)(const float* x, float lowest, float temperature, RandomKey key,
                        int64_t first, float* out, int64_t n);
  void (*adamw)(const ops::AdamWRule& rule, float* grad, float* weights, float* mean,
                float* variance, int64_t n);
  // sums [m, n] += a [m, k] * b [k, n]. m is a multiple of 4, n one of 16, and b's rows lie `pitch`
  // apart.
  void (*add_matmul)(const double* a, const double* b, int64_t pitch, double* sums, int64_t m,
                     int64_t n, int64_t k);
};

// For the best unit that this processor has.
const Vectors& vectors();

}  // namespace weft::cpu
