#include "train/optimizer.h"

#include <algorithm>
#include <numbers>

namespace weft {

Optimizer::Optimizer(Backend& backend, const Groups& groups, ParameterStore& store,
                     const OptimizerSettings& settings)
    : backend_(backend),
      groups_(groups),
      store_(store),
      settings_(settings),
      squares_(backend.allocate(DType::kF32, 1, 1)) {}

double Optimizer::gradient_norm() {
  const Scope scope(backend_, "optimizer");
  backend_.run(ops::Fill{squares_});
  for (const Bucket& bucket : store_.buckets()) {
    for (const Bucket::Span& span : bucket.spans()) {
      if (bucket.frozen || !store_.is_primary(bucket, span.spread)) continue;
      backend_.run(ops::Sum{bucket.grad_shard.slice_cols(span.offset, span.size), squares_, true});
    }
  }
  double total = *backend_.to_host(squares_).data<float>();
  groups_.world.sum_on_host({&total, 1});
  return std::sqrt(total);
}

void Optimizer::apply(int64_t update, double lr, double gradient_norm) {
  const Scope scope(backend_, "optimizer");
  const OptimizerSettings& s = settings_;
  const auto narrow = [](double value) { return static_cast<float>(value); };
  ops::AdamWRule rule{
      .beta1 = narrow(s.beta1),
      .beta2 = narrow(s.beta2),
      .rest1 = narrow(1 - s.beta1),
      .rest2 = narrow(1 - s.beta2),
      .eps = narrow(s.eps),
      .step_size = narrow(lr / (1 - std::pow(s.beta1, update))),
      .root_correction = narrow(1 / std::sqrt(1 - std::pow(s.beta2, update))),
      .grad_scale = narrow(s.clip > 0 ? std::min(1.0, s.clip / (gradient_norm + 1e-6)) : 1)};
  for (Bucket& bucket : store_.buckets()) {
    if (bucket.frozen) continue;
    for (const Bucket::Span& span : bucket.spans()) {
      const auto part = [&](const Tensor& shard) {
        return shard.slice_cols(span.offset, span.size);
      };
      rule.keep = narrow(span.decays ? 1 - lr * s.weight_decay : 1);
      backend_.run(
          ops::AdamW{rule, part(bucket.master), part(bucket.grad_shard), part(bucket.mean),
                     part(bucket.variance),
                     bucket.rounded.dtype == DType::kF32 ? Tensor() : part(bucket.rounded)});
    }
    store_.share(bucket);
  }
}

void Optimizer::discard_gradients() {
  for (const Bucket& bucket : store_.buckets()) {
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
