#include "train/optimizer.h"

#include <algorithm>
#include <numbers>

namespace weft {
namespace {

// The names of AdamW's moments, in buckets and in checkpoints.
constexpr char kMean[] = "mean";
constexpr char kVariance[] = "variance";

}  // namespace

Optimizer::Optimizer(Weights& weights, const OptimizerSettings& settings)
    : weights_(weights),
      backend_(weights.backend()),
      settings_(settings),
      squares_(backend_.allocate(DType::kF32, 1, 1)) {
  weights.declare_state(kMean);
  weights.declare_state(kVariance);
}

double Optimizer::gradient_norm() {
  const Scope scope(backend_, "optimizer");
  backend_.run(ops::Fill{squares_});
  for (const Bucket& bucket : weights_.buckets()) {
    for (const Bucket::Span& span : bucket.spans()) {
      if (bucket.frozen || !weights_.is_primary(bucket, span.placement)) continue;
      backend_.run(ops::Sum{span.of(bucket.grad_shard), squares_, true});
    }
  }
  double total = *backend_.to_host(squares_).data<float>();
  weights_.groups().world.sum_on_host({&total, 1});
  return std::sqrt(total);
}

void Optimizer::apply(int64_t update, double lr, double gradient_norm) {
  const Scope scope(backend_, "optimizer");
  const OptimizerSettings& s = settings_;
  const auto as_float = [](double value) { return static_cast<float>(value); };
  ops::AdamWRule rule{
      .beta1 = as_float(s.beta1),
      .beta2 = as_float(s.beta2),
      .rest1 = as_float(1 - s.beta1),
      .rest2 = as_float(1 - s.beta2),
      .eps = as_float(s.eps),
      .step_size = as_float(lr / (1 - std::pow(s.beta1, update))),
      .root_correction = as_float(1 / std::sqrt(1 - std::pow(s.beta2, update))),
      .grad_scale = as_float(s.clip > 0 ? std::min(1.0, s.clip / (gradient_norm + 1e-6)) : 1)};
  for (Bucket& bucket : weights_.buckets()) {
    if (bucket.frozen) continue;
    for (const Bucket::Span& span : bucket.spans()) {
      rule.keep = as_float(span.decays ? 1 - lr * s.weight_decay : 1);
      backend_.run(ops::AdamW{
          rule, span.of(bucket.master()), span.of(bucket.grad_shard),
          span.of(bucket.state.at(kMean)), span.of(bucket.state.at(kVariance)),
          bucket.value_shard.dtype == DType::kF32 ? Tensor() : span.of(bucket.value_shard)});
    }
    weights_.all_gather(bucket);
  }
}

void Optimizer::discard_gradients() {
  for (const Bucket& bucket : weights_.buckets()) {
    if (!bucket.frozen) backend_.run(ops::Fill{bucket.grad_shard});
  }
}

const char* name_of(Decay decay) {
  constexpr const char* kNames[] = {"constant", "linear", "cosine", "wsd"};
  return kNames[static_cast<int>(decay)];
}

double LearningRate::at(int64_t step) const {
  if (step <= warmup) return peak * step / warmup;
  const int64_t start = decay == Decay::kWsd ? std::max(warmup, steps - steps / 5 - 1) : warmup;
  const double progress = std::max(0.0, static_cast<double>(step - 1 - start) / (steps - start));
  if (decay == Decay::kConstant) return peak;
  const double left =
      decay == Decay::kCosine ? (1 + std::cos(std::numbers::pi * progress)) / 2 : 1 - progress;
  return least + (peak - least) * left;
}

}  // namespace weft
