#pragma once

#include "model/step.h"

namespace weft {

// Carries routed rows to the ranks that hold their experts, and back. With ep = 1 they stay put.
class Dispatch {
 public:
  // `routed` is the step over this rank's rows, `chosen` for each token, sorted by expert as
  // `starts` says. Under expert parallelism this waits for the device, because the messages' sizes
  // depend on the routing.
  Dispatch(const Step& routed, int64_t chosen, const Tensor& starts);

  // The step over the rows that this rank's experts get, and their groups.
  Step of_experts(const Step& routed) const { return routed.over(received_, most_received_); }
  const Tensor& groups() const { return groups_; }

  Tensor to_experts(const Step& routed, const Tensor& rows) const;
  Tensor from_experts(const Step& routed, const Tensor& rows) const;

 private:
  struct Run {
    int peer;
    int64_t first, count;
  };
  static void exchange(const Step& step, const std::vector<Run>& out, const Tensor& from,
                       const std::vector<Run>& in, const Tensor& to);

  Tensor groups_;
  int64_t received_, most_received_;
  std::vector<Run> routed_runs_, expert_runs_;
};

}  // namespace weft
