#pragma once

// The scalar formulas, shared by every back end. T is float, or double in `reference`.

#include <cmath>
#include <type_traits>

#include "core/numbers.h"
#include "core/random.h"

namespace weft::ops {

// Their numbers go into checkpoints, so a new one comes last.
enum class Nonlinearity : uint8_t { kGeluTanh, kGelu, kSilu, kRelu, kSigmoid };

// Calls visit(kind) with the kind as a compile-time constant.
template <class Visitor>
void with_nonlinearity(Nonlinearity kind, const Visitor& visit) {
  using N = Nonlinearity;
  if (kind == N::kGeluTanh) visit(std::integral_constant<N, N::kGeluTanh>());
  if (kind == N::kGelu) visit(std::integral_constant<N, N::kGelu>());
  if (kind == N::kSilu) visit(std::integral_constant<N, N::kSilu>());
  if (kind == N::kRelu) visit(std::integral_constant<N, N::kRelu>());
  if (kind == N::kSigmoid) visit(std::integral_constant<N, N::kSigmoid>());
}

template <class T>
WEFT_SCALAR T sigmoid(T x) {
  return 1 / (1 + std::exp(-x));
}

// GELU's tanh form is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr double kGeluLinear = 1.5957691216057308;  // 2 * sqrt(2 / pi)
constexpr double kGeluCubic = kGeluLinear * 0.044715;

// Most nonlinearities are built on gate = sigmoid(gate_argument(x)). That is the costly part, so
// each back end computes it in its own way, and passes it to the two functions that follow.
template <class T>
WEFT_SCALAR T gate_argument(Nonlinearity kind, T x) {
  return kind == Nonlinearity::kGeluTanh ? x * (T(kGeluLinear) + T(kGeluCubic) * x * x) : x;
}

template <class T>
WEFT_SCALAR T normal_cdf(T x) {
  return (1 + std::erf(x * T(0.7071067811865476))) / 2;
}

template <class T>
WEFT_SCALAR T activation_value(Nonlinearity kind, T x, T gate) {
  if (kind == Nonlinearity::kGelu) return x * normal_cdf(x);
  if (kind == Nonlinearity::kRelu) return x < 0 ? T(0) : x;
  return kind == Nonlinearity::kSigmoid ? gate : x * gate;
}

template <class T>
WEFT_SCALAR T activation_slope(Nonlinearity kind, T x, T gate) {
  if (kind == Nonlinearity::kGelu) {
    return normal_cdf(x) + x * T(0.3989422804014327) * std::exp(-x * x / 2);
  }
  if (kind == Nonlinearity::kRelu) return x > 0 ? T(1) : T(0);
  if (kind == Nonlinearity::kSigmoid) return gate * (1 - gate);
  const T inner = kind == Nonlinearity::kSilu ? T(1) : T(kGeluLinear) + T(3 * kGeluCubic) * x * x;
  return gate + x * gate * (1 - gate) * inner;
}

// One AdamW step as PyTorch defines it. The complements are formed in double, where they are exact.
struct AdamWRule {
  float beta1, beta2, rest1, rest2;  // rest = 1 - beta
  float eps;
  float keep;             // 1 - lr * weight_decay
  float step_size;        // lr / (1 - beta1^t)
  float root_correction;  // 1 / sqrt(1 - beta2^t)
  float grad_scale;       // From clipping.

  template <class T>
  WEFT_SCALAR void apply(T grad, T& weight, T& mean, T& variance) const {
    grad *= grad_scale;
    mean = beta1 * mean + rest1 * grad;
    variance = beta2 * variance + rest2 * grad * grad;
    weight = weight * keep - step_size * mean / (std::sqrt(variance) * root_correction + eps);
  }
};

// The first key that the query at `position` sees; it sees all from there up to itself.
WEFT_SCALAR int64_t first_visible(int64_t position, int64_t window) {
  return window > 0 && position >= window ? position - window + 1 : 0;
}

// Adding this to scaled logits and taking the largest draws from their softmax.
WEFT_SCALAR float gumbel_noise(RandomKey key, int64_t token) {
  return -logf(-logf((static_cast<float>(key.bits(token) >> 41) + 0.5F) * 0x1p-23F));
}

// DPO's margin for a pair, from each reply's summed token losses (its negative log-probability).
template <class T>
WEFT_SCALAR T preference_margin(T beta, T chosen, T rejected, T reference_chosen,
                                T reference_rejected) {
  return beta * ((reference_chosen - chosen) - (reference_rejected - rejected));
}

// One pair of Preference. `reference` and `weights` may be null.
WEFT_SCALAR void score_pair(int64_t pair, float beta, float scale, const float* losses,
                            const int32_t* starts, const float* reference, float* totals,
                            float* weights) {
  const int64_t s = 2 * pair;
  for (int64_t side = s; side < s + 2; ++side) {
    float total = 0;
    for (int32_t t = starts[side]; t < starts[side + 1]; ++t) total += losses[t];
    totals[side] = total;
  }
  if (reference == nullptr) return;
  const float margin =
      preference_margin(beta, totals[s], totals[s + 1], reference[s], reference[s + 1]);
  const float weight = scale * beta * sigmoid(-margin);
  for (int32_t t = starts[s]; t < starts[s + 2]; ++t) {
    weights[t] = t < starts[s + 1] ? weight : -weight;
  }
}

// A token's loss is logsumexp - target_logit.
struct LossTerms {
  float logsumexp, target_logit;
};

// Of row `row`, from CrossEntropy's `shards`, in which each rank has `rows` of `all_rows`.
WEFT_SCALAR LossTerms join_shards(const float* shards, int64_t all_rows, int64_t rows,
                                  int64_t row) {
  float peak = shards[2 * row];
  for (int64_t i = row; i < all_rows; i += rows) peak = fmaxf(peak, shards[2 * i]);
  float total = 0;
  float target_logit = 0;
  for (int64_t i = row; i < all_rows; i += rows) {
    total += expf(shards[2 * i] - peak);
    target_logit += shards[2 * i + 1];
  }
  return {peak + logf(total), target_logit};
}

// From the gradient of one token's k routing weights to that of its probabilities.
class RouteGradient {
 public:
  WEFT_SCALAR RouteGradient(const float* probabilities, const int32_t* choices,
                            const float* grad_weights, int64_t k, bool normalize)
      : choices_(choices), grad_weights_(grad_weights), k_(k) {
    if (!normalize) return;
    total_ = 0;
    for (int64_t j = 0; j < k; ++j) {
      total_ += probabilities[choices[j]];
      shift_ += probabilities[choices[j]] * grad_weights[j];
    }
    shift_ /= total_;
  }

  WEFT_SCALAR float of_probability(int64_t expert) const {
    for (int64_t j = 0; j < k_; ++j) {
      if (choices_[j] == expert) return (grad_weights_[j] - shift_) / total_;
    }
    return 0;
  }

 private:
  const int32_t* choices_;
  const float* grad_weights_;
  int64_t k_;
  float total_ = 1;
  float shift_ = 0;
};

}  // namespace weft::ops
