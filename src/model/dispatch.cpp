#include "model/dispatch.h"

#include <algorithm>

namespace weft {
namespace {

// [ranks, experts]: how many rows each rank has for each expert.
std::vector<double> all_counts(const Step& routed, const Tensor& starts) {
  Communicator& ep = *routed.groups.ep;
  const int64_t experts = starts.cols - 1;
  std::vector<double> counts(ep.size() * experts);
  if (!routed.backend.holds_data()) {  // A dry run takes the routing to be even.
    for (int64_t i = 0; i < std::ssize(counts); ++i) {
      const int64_t share = (routed.tokens + i % experts) / experts;
      counts[i] = static_cast<double>(share);
    }
    return counts;
  }
  if (routed.tokens > 0) {
    const Tensor host = routed.backend.to_host(starts);
    for (int64_t e = 0; e < experts; ++e) {
      counts[ep.rank() * experts + e] = host.data<int32_t>()[e + 1] - host.data<int32_t>()[e];
    }
  }
  ep.sum_on_host(counts);
  return counts;
}

}  // namespace

Dispatch::Dispatch(const Step& routed, int64_t chosen, const Tensor& starts)
    : groups_(starts), received_(routed.tokens), most_received_(routed.capacity) {
  const Communicator& ep = *routed.groups.ep;
  if (ep.size() == 1) return;
  const int64_t experts = starts.cols - 1;
  const int64_t own_experts = experts / ep.size();
  const std::vector<double> counts = all_counts(routed, starts);
  const auto count = [&](int rank, int64_t e) {
    return static_cast<int64_t>(counts[rank * experts + e]);
  };

  for (int64_t e = 0, first = 0; e < experts; first += count(ep.rank(), e++)) {
    routed_runs_.push_back({static_cast<int>(e / own_experts), first, count(ep.rank(), e)});
  }
  std::vector<int32_t> groups = {0};
  received_ = 0;
  for (int64_t e = ep.rank() * own_experts; e < (ep.rank() + 1) * own_experts; ++e) {
    for (int peer = 0; peer < ep.size(); received_ += count(peer++, e)) {
      expert_runs_.push_back({peer, received_, count(peer, e)});
    }
    groups.push_back(static_cast<int32_t>(received_));
  }
  // No token is dropped, however they choose. One chooses no expert twice.
  most_received_ = routed.capacity / chosen * std::min(chosen, own_experts) * ep.size();
  groups_ = routed.fixed(DType::kI32, 1, own_experts + 1);
  routed.backend.upload(Tensor::borrow(groups), groups_);
}

void Dispatch::exchange(const Step& step, const std::vector<Run>& out, const Tensor& from,
                        const std::vector<Run>& in, const Tensor& to) {
  const auto transfers = [](const std::vector<Run>& runs, const Tensor& rows) {
    std::vector<comm::Exchange::Transfer> result;
    for (const Run& run : runs) {
      if (run.count > 0) result.push_back({run.peer, rows.slice_rows(run.first, run.count)});
    }
    return result;
  };
  step.groups.ep->run(comm::Exchange{transfers(out, from), transfers(in, to)});
}

Tensor Dispatch::to_experts(const Step& routed, const Tensor& rows) const {
  if (routed.groups.ep->size() == 1) return rows;
  Tensor received = of_experts(routed).rows(rows.cols);
  exchange(routed, routed_runs_, rows, expert_runs_, received);
  return received;
}

Tensor Dispatch::from_experts(const Step& routed, const Tensor& rows) const {
  if (routed.groups.ep->size() == 1) return rows;
  Tensor returned = routed.rows(rows.cols);
  exchange(routed, expert_runs_, rows, routed_runs_, returned);
  return returned;
}

}  // namespace weft
