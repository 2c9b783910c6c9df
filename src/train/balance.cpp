#include "train/balance.h"

#include "model/pipeline_stages.h"

namespace weft {

Balancer::Balancer(Backend& backend, const Groups& groups, const ModelConfig& config,
                   int64_t micro_batches, BalanceScope scope)
    : backend_(backend),
      groups_(groups),
      routing_(config.routing()),
      micro_batches_(micro_batches),
      scope_(routing_.balance > 0 ? scope : BalanceScope::kMicroBatch),
      all_layers_(static_cast<double>(config.sparse_layers())),
      loads_(backend.zeros(DType::kF32, scope_ == BalanceScope::kStep ? 2 : 2 * micro_batches,
                           routing_.experts)) {
  const std::vector<int64_t> bounds = chunk_bounds(config, groups.place.layout);
  for (int chunk = 0; chunk < groups.place.layout.chunks(); ++chunk) {
    for (int64_t layer = bounds[chunk]; layer < bounds[chunk + 1]; ++layer) {
      if (groups.place.holds_chunk(chunk) && config.layers[layer].description().routing)
        ++own_layers_;
    }
  }
}

bool Balancer::needs_look_ahead() const {
  return scope_ == BalanceScope::kStep && (micro_batches_ > 1 || groups_.pp->size() > 1);
}

void Balancer::start_step(double all_tokens) {
  all_tokens_ = all_tokens;
  closed_ = false;
  summed_pools_ = 0;
  backend_.run(ops::Fill{loads_});
}

Tensor Balancer::load_of(int64_t micro_batch) const {
  return loads_.slice_rows(scope_ == BalanceScope::kStep ? 0 : 2 * micro_batch, 2);
}

Balance Balancer::for_forward(int64_t micro_batch) const {
  return {load_of(micro_batch), !closed_};
}

Balance Balancer::for_backward(int64_t micro_batch, int64_t tokens) {
  if (scope_ == BalanceScope::kStep) {
    close_counts();
  } else if (micro_batch == summed_pools_) {  // Its first backward on this stage.
    groups_.cp->run(comm::AllReduce{load_of(summed_pools_++)});
  }
  // A pool of n routings has the loss experts × Σ count · probabilities / n², and weighs n / all.
  const double all = all_tokens_ * all_layers_;
  const double pool = scope_ == BalanceScope::kStep ? all : std::max(1.0, tokens * own_layers_);
  return {load_of(micro_batch), false,
          static_cast<float>(routing_.balance * routing_.experts / (pool * all))};
}

void Balancer::close_counts() {
  if (closed_) return;
  closed_ = true;
  (scope_ == BalanceScope::kStep ? groups_.replicas : groups_.dp)->run(comm::AllReduce{loads_});
  groups_.pp->run(comm::AllReduce{loads_});
}

ExpertLoad Balancer::collect() {
  close_counts();
  const Tensor loads = backend_.to_host(loads_);
  const double all = all_tokens_ * all_layers_;
  ExpertLoad result;
  for (int64_t e = 0; e < routing_.experts; ++e) {
    double sums[2] = {};  // Copies, and probabilities.
    for (int64_t r = 0; r < loads.rows; ++r) sums[r % 2] += loads.row<float>(r)[e];
    result.balance_loss += routing_.experts * sums[0] * sums[1] / (all * all);
    result.shares.push_back(sums[0] / (all * routing_.chosen));
  }
  return result;
}

}  // namespace weft
