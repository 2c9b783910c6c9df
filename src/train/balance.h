#pragma once

#include "model/config.h"
#include "model/pass.h"

namespace weft {

enum class BalanceScope : uint8_t {
  kStep,        // Over all of a step's tokens, so that no division of the step changes it.
  kMicroBatch,  // Over each micro-batch and stage, which needs no look ahead.
};

struct ExpertLoad {
  double balance_loss = 0;
  std::vector<double> shares;  // Of the routed copies, for each expert, over all layers.
};

// The balance loss as Transformers defines it: experts × Σ_e f_e · p_e, where f_e is the fraction
// of tokens that choose expert e and p_e its mean probability, both over all layers. Its gradient
// needs f before the backward pass.
class Balancer {
 public:
  Balancer(Backend& backend, const Groups& groups, const ModelConfig& config, int64_t micro_batches,
           BalanceScope scope);

  // Whether the step's routing must be counted in a forward pass of its own.
  bool needs_look_ahead() const;
  void start_step(double all_tokens);
  Balance for_forward(int64_t micro_batch) const;
  Balance for_backward(int64_t micro_batch, int64_t tokens);
  // Waits for the device.
  ExpertLoad collect();
  // Sums the counts over the ranks. After this, forward passes count no more.
  void close_counts();

 private:
  Tensor load_of(int64_t micro_batch) const;

  Backend& backend_;
  const Groups& groups_;
  Routing routing_;
  int64_t micro_batches_;
  BalanceScope scope_;
  double all_layers_, own_layers_ = 0;
  double all_tokens_ = 0;
  bool closed_ = false;
  int64_t summed_pools_ = 0;  // Of micro-batches, over the context-parallel ranks.
  Tensor loads_;              // fp32 [2 * pools, experts]
};

}  // namespace weft
