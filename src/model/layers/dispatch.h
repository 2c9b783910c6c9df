#pragma once

#include "model/tape/var.h"

namespace weft {

// Carries routed rows to the ranks that hold their experts, and back: expert parallelism's
// all-to-all. With ep = 1 they stay put.
class Dispatch {
 public:
  // `routed` are this rank's rows, `chosen` for each token, sorted by expert as `starts` says.
  // Under expert parallelism this waits for the device, because the messages' sizes depend on the
  // routing.
  Dispatch(Communicator& ep, const Rows& routed, int64_t chosen, const Tensor& starts);

  // Where each of this rank's experts' rows begin, as ops::Matmul has it.
  const Tensor& groups() const { return groups_; }

  Var to_experts(const Var& x) const { return carry(x, routed_, received_); }
  Var from_experts(const Var& x) const { return carry(x, received_, routed_); }

 private:
  // The rows on one side of the exchange, and the peer that each run of them goes to or comes from.
  struct Side {
    struct Run {
      int peer;
      int64_t first, count;
    };
    Rows rows;
    std::vector<Run> runs;
  };
  using SharedSide = std::shared_ptr<Side>;  // The backward pass keeps both.
  Var carry(const Var& x, const SharedSide& from, const SharedSide& to) const;
  static Tensor exchange(Communicator& ep, const Tensor& values, const Side& from, const Side& to);

  Communicator& ep_;
  Tensor groups_;
  SharedSide routed_, received_;
};

}  // namespace weft
