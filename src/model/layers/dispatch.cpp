#include "model/layers/dispatch.h"

#include <algorithm>

namespace weft {
namespace {

// [ranks, experts]: how many rows each rank has for each expert.
std::vector<double> all_counts(Communicator& ep, const Rows& routed, const Tensor& starts) {
  const int64_t experts = starts.cols - 1;
  std::vector<double> counts(ep.size() * experts);
  if (!routed.backend->holds_data()) {  // A dry run takes the routing to be even.
    for (int64_t i = 0; i < std::ssize(counts); ++i) {
      const int64_t share = (routed.count + i % experts) / experts;
      counts[i] = static_cast<double>(share);
    }
    return counts;
  }
  if (routed.count > 0) {
    const Tensor host = routed.backend->to_host(starts);
    for (int64_t e = 0; e < experts; ++e) {
      counts[ep.rank() * experts + e] = host.data<int32_t>()[e + 1] - host.data<int32_t>()[e];
    }
  }
  ep.sum_on_host(counts);
  return counts;
}

}  // namespace

Dispatch::Dispatch(Communicator& ep, const Rows& routed, int64_t chosen, const Tensor& starts)
    : ep_(ep), groups_(starts) {
  if (ep.size() == 1) return;
  routed_ = std::make_shared<Side>(Side{routed});
  received_ = std::make_shared<Side>();
  const int64_t experts = starts.cols - 1;
  const int64_t own_experts = experts / ep.size();
  const std::vector<double> counts = all_counts(ep, routed, starts);
  const auto count = [&](int rank, int64_t e) {
    return static_cast<int64_t>(counts[rank * experts + e]);
  };

  routed_->runs.reserve(experts);
  received_->runs.reserve(experts);
  for (int64_t e = 0, first = 0; e < experts; first += count(ep.rank(), e++)) {
    routed_->runs.push_back({static_cast<int>(e / own_experts), first, count(ep.rank(), e)});
  }
  std::vector<int32_t> groups = {0};
  int64_t received = 0;
  for (int64_t e = ep.rank() * own_experts; e < (ep.rank() + 1) * own_experts; ++e) {
    for (int peer = 0; peer < ep.size(); received += count(peer++, e)) {
      received_->runs.push_back({peer, received, count(peer, e)});
    }
    groups.push_back(static_cast<int32_t>(received));
  }
  // No token is dropped, however they choose. One chooses no expert twice.
  received_->rows = routed.resized(
      received, routed.capacity / chosen * std::min(chosen, own_experts) * ep.size());
  groups_ = routed.fixed(DType::kI32, 1, own_experts + 1);
  routed.backend->upload(Tensor::borrow(groups), groups_);
}

Tensor Dispatch::exchange(Communicator& ep, const Tensor& values, const Side& from,
                          const Side& to) {
  const auto transfers = [](const Side& side, const Tensor& rows) {
    std::vector<comm::Exchange::Transfer> result;
    result.reserve(side.runs.size());
    for (const Side::Run& run : side.runs) {
      if (run.count > 0) result.push_back({run.peer, rows.slice_rows(run.first, run.count)});
    }
    return result;
  };
  Tensor arrived = to.rows.matrix(values.cols);
  ep.run(comm::Exchange{transfers(from, values), transfers(to, arrived)});
  return arrived;
}

Var Dispatch::carry(const Var& x, const SharedSide& from, const SharedSide& to) const {
  if (ep_.size() == 1) return x;
  Var y(x.pass(), to->rows, exchange(ep_, x.value(), *from, *to));
  y.on_backward(Saves::kValues, [&ep = ep_, from, to, to_x = x.gradient()](const Gradient& grad) {
    to_x->add({exchange(ep, grad.values, *to, *from)});
  });
  return y;
}

}  // namespace weft
