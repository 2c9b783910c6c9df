#pragma once

#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "core/awaitable.h"
#include "core/tensor.h"

namespace weft {
namespace comm {

// Tensors are contiguous, lie on the back end's device, and may be empty. Sums take fp32 and bf16.

struct AllReduce {
  Tensor values;  // Summed in place.
};

// `whole` is the ranks' equal parts in order. `part` may be this rank's own place in `whole`.
struct AllGather {
  Tensor part, whole;
};
struct ReduceScatter {
  Tensor whole, part;  // `whole` is left undefined outside `part`.
};

// Concurrent sends and receives: an all-to-all, or a transfer between pipeline stages. Transfers
// between two ranks are matched in order, and a rank may send to itself.
struct Exchange {
  struct Transfer {
    int peer;
    Tensor values;
  };
  std::vector<Transfer> sends, receives;
};

using Message = std::variant<AllReduce, AllGather, ReduceScatter, Exchange>;

}  // namespace comm

// A group of ranks. All members must start the same collectives in the same order.
class Communicator {
 public:
  using Request = Awaitable;  // A message in flight.

  Communicator(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Communicator() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // The message comes after all work given to the back end so far, and overlaps what follows.
  [[nodiscard]] virtual std::unique_ptr<Request> start(comm::Message message) = 0;
  void run(comm::Message message) { start(std::move(message))->wait(); }

  // Sums a few host values over the group, and waits for the result.
  virtual void sum_on_host(std::span<double> values) = 0;

  // Returns the subgroup of `members`, which are ranks of this group in ascending order and include
  // the caller. Every rank calls this, each with its own subgroup.
  virtual std::unique_ptr<Communicator> split(const std::vector<int>& members) = 0;

 private:
  int rank_, size_;
};

// A communicator that moves no data. It serves groups of one rank, where each part is already the
// whole, and dry runs.
class SilentCommunicator : public Communicator {
 public:
  explicit SilentCommunicator(int rank = 0, int size = 1) : Communicator(rank, size) {}

  std::unique_ptr<Request> start(comm::Message message) override;
  void sum_on_host(std::span<double> /*values*/) override {}
  std::unique_ptr<Communicator> split(const std::vector<int>& members) override;
};

}  // namespace weft
