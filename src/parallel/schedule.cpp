#include "parallel/schedule.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace weft {
namespace {

using Kind = Action::Kind;

struct Timed {
  int64_t time;
  int sender;  // Orders simultaneous transfers. Computations come after all of them.
  Action action;
};

}  // namespace

std::vector<Action> computations(const Layout& layout, int stage, int micro_batches,
                                 bool with_backward) {
  const auto nth = [&](int n, bool backward) {  // pp micro-batches go through each chunk in turn.
    const int turn = n / layout.pp % layout.vpp;
    return Action{Kind::kCompute, backward, n / layout.chunks() * layout.pp + n % layout.pp,
                  (backward ? layout.vpp - 1 - turn : turn) * layout.pp + stage};
  };
  const int count = micro_batches * layout.vpp;
  const int later_stages = layout.pp - 1 - stage;
  const int lead = layout.vpp == 1 ? later_stages : 2 * later_stages + (layout.vpp - 1) * layout.pp;
  std::vector<Action> actions;
  for (int n = 0; n < count + lead; ++n) {
    if (n < count) actions.push_back(nth(n, false));
    if (n >= lead && with_backward) actions.push_back(nth(n - lead, true));
  }
  return actions;
}

// Simulates the computations, with a forward taking one unit of time and a backward two, and places
// both ends of each transfer at the moment when its data is ready.
std::vector<std::vector<Action>> make_schedule(const Layout& layout, int micro_batches,
                                               bool with_backward) {
  const int stages = layout.pp;
  const int chunks = layout.chunks();
  std::vector<std::vector<Action>> schedule(stages);
  for (int s = 0; s < stages; ++s)
    schedule[s] = computations(layout, s, micro_batches, with_backward);
  if (stages == 1) return schedule;

  constexpr int64_t kNotYet = -1;
  std::vector<int64_t> arrivals(int64_t{2} * micro_batches * chunks, kNotYet);
  const auto arrival = [&](const Action& a) -> int64_t& {
    return arrivals[(int64_t{a.micro_batch} * chunks + a.chunk) * 2 + (a.backward ? 1 : 0)];
  };
  const auto exists = [&](int chunk) { return chunk >= 0 && chunk < chunks; };
  std::vector<std::vector<Timed>> timed(stages);
  std::vector<int64_t> clock(stages);
  std::vector<size_t> done(stages);
  for (bool moved = true; std::exchange(moved, false);) {
    for (int s = 0; s < stages; ++s) {
      for (; done[s] < schedule[s].size(); ++done[s], moved = true) {
        const Action work = schedule[s][done[s]];
        const bool needs_input = exists(work.chunk + (work.backward ? 1 : -1));
        if (needs_input && arrival(work) == kNotYet) break;
        clock[s] = std::max(clock[s], arrival(work));
        timed[s].push_back({clock[s], stages, work});
        clock[s] += work.backward ? 2 : 1;
        const Action send{Kind::kSend, work.backward, work.micro_batch, work.chunk};
        if (!exists(send.peer_chunk())) continue;
        const Action receive{Kind::kReceive, work.backward, work.micro_batch, send.peer_chunk()};
        arrival(receive) = clock[s];
        timed[s].push_back({clock[s], s, send});
        timed[receive.chunk % stages].push_back({clock[s], s, receive});
      }
    }
  }
  for (int s = 0; s < stages; ++s) {
    if (done[s] < schedule[s].size()) {
      fail("{} has no schedule for {} micro-batches", layout.text(), micro_batches);
    }
    std::ranges::sort(timed[s], {}, [](const Timed& t) { return std::pair(t.time, t.sender); });
    schedule[s].clear();
    for (const Timed& entry : timed[s]) schedule[s].push_back(entry.action);
  }
  return schedule;
}

}  // namespace weft
