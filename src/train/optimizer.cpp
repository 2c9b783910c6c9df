#include "train/optimizer.h"

#include <algorithm>
#include <numbers>

namespace weft {

// Tables stay in fp32 because a rare token's row would share a block with a common one's. Its mean
// would then round back to the same level at each step, never decay, and push the row along. Small
// matrices stay too, as in bitsandbytes.
Moments moments_of(OptimizerKind kind, const Parameter& parameter) {
  if (kind == OptimizerKind::kAdamW || !is_hidden_matrix(parameter)) return Moments::kFp32;
  if (kind == OptimizerKind::kMuon) return Moments::kMomentum;
  const auto is_small = [](const Piece& piece) { return piece.weight.whole().size() < 4096; };
  return std::ranges::any_of(parameter.pieces, is_small) ? Moments::kFp32 : Moments::kEightBit;
}

Optimizer::Optimizer(Weights& weights, const OptimizerSettings& settings)
    : weights_(weights),
      backend_(weights.backend()),
      settings_(settings),
      squares_(backend_.allocate(DType::kF32, 1, 1)) {
  weights.declare_moments(std::bind_front(moments_of, settings.kind));
  if (settings.kind != OptimizerKind::kAdamW8) return;
  mean_book_ = backend_.to_device(codebook_of(kMean).record());
  variance_book_ = backend_.to_device(codebook_of(kVariance).record());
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
  const ops::AdamWRule adamw{
      .beta1 = as_float(s.beta1),
      .beta2 = as_float(s.beta2),
      .rest1 = as_float(1 - s.beta1),
      .rest2 = as_float(1 - s.beta2),
      .eps = as_float(s.eps),
      .keep = as_float(1 - lr * s.weight_decay),
      .step_size = as_float(lr / (1 - std::pow(s.beta1, update))),
      .root_correction = as_float(1 / std::sqrt(1 - std::pow(s.beta2, update))),
      .grad_scale = as_float(s.clip > 0 ? std::min(1.0, s.clip / (gradient_norm + 1e-6)) : 1)};
  const MuonRule muon{as_float(lr), adamw.keep, adamw.grad_scale};
  for (Bucket& bucket : weights_.buckets()) {
    if (bucket.frozen) continue;
    update_bucket(bucket, adamw, muon);
    bucket.note_cleared_grads();
    weights_.all_gather(bucket);
  }
}

void Optimizer::update_bucket(const Bucket& bucket, const ops::AdamWRule& adamw,
                              const MuonRule& muon) {
  for (const Bucket::Span& span : bucket.spans()) {
    const Bucket::State state = bucket.state_of(span);
    const Tensor &master = state.at(kMasterWeights), grad = span.of(bucket.grad_shard);
    ops::AdamWRule rule = adamw;
    if (!span.decays) rule.keep = 1;
    if (span.moments == Moments::kFp32) {
      backend_.run(ops::AdamW{rule, master, grad, state.at(kMean), state.at(kVariance),
                              bucket.compute_weights(span)});
    } else if (span.moments == Moments::kEightBit) {
      const auto moment = [&](const char* name, const Tensor& book) {
        return ops::AdamW8::Moment{book, state.at(codes_of(name)), state.at(scales_for(name))};
      };
      backend_.run(ops::AdamW8{rule, master, grad, moment(kMean, mean_book_),
                               moment(kVariance, variance_book_), bucket.compute_weights(span)});
    }
  }
  muon_step(weights_, bucket, muon);
}

void Optimizer::discard_gradients() {
  for (Bucket& bucket : weights_.buckets()) {
    if (bucket.frozen) continue;
    backend_.run(ops::Fill{bucket.grad_shard});
    bucket.note_cleared_grads();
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
