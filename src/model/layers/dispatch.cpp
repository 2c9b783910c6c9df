#include "model/layers/dispatch.h"

#include <algorithm>
#include <numeric>

#include "model/tape/recompute.h"

namespace weft {
namespace {

// The rows that a rank's experts take in one round, over those of even routing.
constexpr double kCapacityFactor = 1.25;

// Rows that go to one rank, or come from it.
struct Parcel {
  int peer;
  int64_t first, count;
};

// This rank's part in one all-to-all, there and back.
struct Round {
  std::vector<Parcel> sent;      // Of its routed copies.
  std::vector<Parcel> received;  // Of its experts' rows.
  std::vector<int32_t> groups;   // Where each of its experts' rows begin, as ops::Matmul has it.
};

// Where each expert's copies begin. A dry run takes the routing to be even.
std::vector<int32_t> expert_starts(const Rows& copies, const Tensor& groups) {
  const int64_t experts = groups.cols - 1;
  std::vector<int32_t> starts(experts + 1);
  // A dry run downloads too, so that the planner sees the host wait for the device.
  if (copies.count > 0) copies.backend->download(groups, Tensor::borrow(starts));
  if (copies.backend->holds_data()) return starts;
  for (int64_t e = 0; e <= experts; ++e)
    starts[e] = static_cast<int32_t>(copies.count * e / experts);
  return starts;
}

// One layer's rounds for one micro-batch. The backward pass sends each round's rows again, and
// repeats the experts' first matmul, so that no routing changes what is saved.
class Dispatch {
 public:
  Dispatch(const Var& x, const Routes& routes, const Mlp& experts)
      : pass_(x.pass()),
        ep_(*pass_.groups().ep),
        experts_(experts),
        copies_(x.rows().times(routes.places.cols)),
        tokens_(x.value()),
        sources_(routes.sources),
        senders_(pass_.groups().place.layout.folds_experts() ? pass_.groups().tp->size() : 1),
        capacity_(std::llround(std::ceil(kCapacityFactor * copies_.capacity / senders_))) {
    plan_rounds(expert_starts(copies_, routes.groups));
  }

  // Both overwrite their argument.
  Tensor forward(const Tensor& copies) {
    Tensor results = room_for_replies(copies);
    for (const Round& round : rounds_) {
      const bool is_first = &round == rounds_.data();
      // A replay's backward follows at once, so it may as well keep one round.
      Visit visit =
          run(round, carry_there(round, copies), Tape(is_first && pass_.tape.is_replay()));
      carry_back(round, std::exchange(visit.result, {}), results);
      if (is_first) first_ = std::move(visit);
    }
    replay_ = Tape::replay_of(first_.tape);
    return results;
  }

  Tensor backward(const Tensor& grad) {
    Tensor grad_copies = room_for_replies(grad);
    for (const Round& round : rounds_) {
      const bool was_kept = &round == rounds_.data() && first_.tape.records();
      Visit visit = was_kept ? std::move(first_) : run_again(round);
      visit.to_result->add({carry_there(round, grad)});
      visit.tape.backward();
      carry_back(round, visit.to_input->take().values, grad_copies);
    }
    return grad_copies;
  }

 private:
  // One round's call of the experts.
  struct Visit {
    Tape tape;
    Slot to_input, to_result;
    Tensor result;
  };

  // A rank's experts take their rows by expert and then by sender, `capacity_` at a time.
  void plan_rounds(const std::vector<int32_t>& starts) {
    const int64_t experts = std::ssize(starts) - 1, own_experts = experts / ep_.size();
    const int64_t sender = senders_ > 1 ? pass_.groups().tp->rank() : 0;
    const auto boundary = [&](int64_t e, int64_t part) {
      return starts[e] + (starts[e + 1] - starts[e]) * part / senders_;
    };
    const auto own_count = [&](int64_t e) { return boundary(e, sender + 1) - boundary(e, sender); };
    std::vector<double>
        counts;  // [experts, ranks]. In a dry run, all ranks send what this one does.
    if (copies_.backend->holds_data()) {
      counts.resize(experts * ep_.size());
      for (int64_t e = 0; e < experts; ++e)
        counts[e * ep_.size() + ep_.rank()] = static_cast<double>(own_count(e));
      ep_.sum_on_host(counts);
    }
    const auto sent_by = [&](int first_peer, int end, int64_t e) {
      if (counts.empty()) return (end - first_peer) * own_count(e);
      const double* to_expert = &counts[e * ep_.size()];
      return static_cast<int64_t>(std::accumulate(to_expert + first_peer, to_expert + end, 0.0));
    };

    // There is always a second round, if only an empty one, so that the memory plan has seen it.
    const Round empty{.groups = std::vector<int32_t>(own_experts + 1)};
    rounds_.assign(2, empty);
    int64_t row = 0;  // Among all that the holder gets.
    for (int64_t e = 0; e < experts; ++e) {
      const auto holder = static_cast<int>(e / own_experts);
      if (e % own_experts == 0) row = 0;
      // Of another rank's expert, only this rank's own rows matter here.
      const int first_peer = holder == ep_.rank() ? 0 : ep_.rank();
      const int end = holder == ep_.rank() ? ep_.size() : ep_.rank() + 1;
      row += sent_by(0, first_peer, e);
      for (int peer = first_peer; peer < end; ++peer) {
        const int64_t all = sent_by(peer, peer + 1, e);
        for (int64_t done = 0, count = 0; done < all; done += count, row += count) {
          count = std::min(all - done, capacity_ - row % capacity_);
          while (row / capacity_ >= std::ssize(rounds_)) rounds_.push_back(empty);
          Round& round = rounds_[row / capacity_];
          if (peer == ep_.rank()) round.sent.push_back({holder, boundary(e, sender) + done, count});
          if (holder != ep_.rank()) continue;
          round.received.push_back({peer, row % capacity_, count});
          round.groups[e % own_experts + 1] += static_cast<int32_t>(count);
        }
      }
      row += sent_by(end, ep_.size(), e);
      while (row > capacity_ * std::ssize(rounds_)) rounds_.push_back(empty);
    }
    for (Round& round : rounds_)
      std::partial_sum(round.groups.begin(), round.groups.end(), round.groups.begin());
  }

  Rows rows_in(const Round& round) const { return copies_.resized(round.groups.back(), capacity_); }

  // A reply takes the place of the row that was sent. The rows that others send count as zeros, in
  // the sum over the tensor-parallel ranks.
  Tensor room_for_replies(const Tensor& sent) const {
    if (senders_ == 1) return sent;
    Tensor zeros = copies_.matrix(sent.cols);
    copies_.run(ops::Fill{zeros});
    return zeros;
  }

  static std::vector<comm::Exchange::Transfer> transfers_of(const std::vector<Parcel>& parcels,
                                                            const Tensor& rows) {
    std::vector<comm::Exchange::Transfer> result;
    result.reserve(parcels.size());
    for (const auto& [peer, first, count] : parcels)
      result.push_back({peer, rows.slice_rows(first, count)});
    return result;
  }
  void exchange(comm::Exchange message) const {
    if (!message.sends.empty() || !message.receives.empty()) ep_.run(std::move(message));
  }
  Tensor carry_there(const Round& round, const Tensor& copies) const {
    Tensor arrived = rows_in(round).matrix(copies.cols);
    exchange({transfers_of(round.sent, copies), transfers_of(round.received, arrived)});
    return arrived;
  }
  void carry_back(const Round& round, const Tensor& replies, const Tensor& copies) const {
    exchange({transfers_of(round.received, replies), transfers_of(round.sent, copies)});
  }

  Visit run(const Round& round, Tensor arrived, Tape tape) const {
    const Var x(pass_, rows_in(round), std::move(arrived));
    const Tensor groups = copies_.fixed(DType::kI32, 1, std::ssize(round.groups));
    if (x.rows().count > 0) copies_.backend->upload(Tensor::borrow(round.groups), groups);
    const Var y = pass_.on_tape(tape, [&] { return experts_.partial(x, groups); });
    return {std::move(tape), x.gradient(), y.gradient(), y.value()};
  }
  Visit run_again(const Round& round) const {
    const Scope scope(*copies_.backend, kRecomputeScope);
    Tensor rows = copies_.matrix(tokens_.cols);
    if (!round.sent.empty()) copies_.run(ops::GatherRows{tokens_, sources_, rows});
    rows = carry_there(round, rows);
    return run(round, std::move(rows), replay_);
  }

  Pass& pass_;
  Communicator& ep_;
  const Mlp& experts_;
  Rows copies_;
  Tensor tokens_, sources_;
  // The ranks that have these same copies, and each send a part of every expert's.
  int64_t senders_;
  int64_t capacity_;
  std::vector<Round> rounds_;
  Visit first_;
  Tape replay_;  // Empty, for each round that runs again.
};

}  // namespace

Var through_experts(const Var& x, const Routes& routes, const Mlp& experts) {
  Pass& pass = x.pass();
  if (pass.groups().ep->size() == 1) {
    const Slot to_dots = experts.can_give_dots() ? weights_gradient_from_dots(routes) : nullptr;
    pass.routed_tokens = routes.sources;
    const Var y = experts.partial(copies_by_expert(x, routes), routes.groups, to_dots);
    pass.routed_tokens = {};
    return to_dots ? combine_and_forget(y, routes) : combine(y, routes.weights, routes.places);
  }
  const Var copies = copies_by_expert(x, routes);
  const auto dispatch = std::make_shared<Dispatch>(x, routes, experts);
  const Var y = copies.with(dispatch->forward(copies.value()));
  y.on_backward(Saves::kValues, [dispatch, rows = copies.rows(),
                                 to_copies = copies.gradient()](const Gradient& grad) {
    to_copies->add({dispatch->backward(grad.to_overwrite(rows))});
  });
  return combine(y, routes.weights, routes.places);
}

}  // namespace weft
