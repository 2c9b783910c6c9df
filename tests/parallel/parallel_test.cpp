#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "comm/launch.h"
#include "comm/stragglers.h"
#include "parallel/schedule.h"
#include "weights/bucket.h"

namespace weft {
namespace {

// Four hosts with two ranks each. Links between hosts are a tenth as fast as those within one.
ClusterSpeeds healthy_cluster() {
  ClusterSpeeds speeds{{"a", "a", "b", "b", "c", "c", "d", "d"}, std::vector(8, 1e12)};
  for (const int distance : {1, 2, 4}) {
    for (int first = 0; first + distance < 8; ++first) {
      const bool is_inner = speeds.hosts[first] == speeds.hosts[first + distance];
      speeds.pairs.push_back({first, first + distance, (is_inner ? 100e9 : 10e9) + first * 1e8});
    }
  }
  return speeds;
}

template <class IsSlow>
std::string verdict_on_links(const IsSlow& is_slow) {
  ClusterSpeeds speeds = healthy_cluster();
  for (auto& [first, second, rate] : speeds.pairs) {
    if (first / 2 != second / 2 && is_slow(first, second)) rate /= 4;
  }
  const std::vector<std::string> found = find_stragglers(speeds);
  return found.size() == 1 ? found[0].substr(0, found[0].find(" is slow")) : "not one";
}

TEST(Stragglers, TheSmallestPartThatExplainsAllIsBlamed) {
  ClusterSpeeds speeds = healthy_cluster();
  EXPECT_TRUE(find_stragglers(speeds).empty());
  speeds.flops[5] /= 2;
  EXPECT_TRUE(find_stragglers(speeds).at(0).starts_with("rank 5 on c computes slowly"));
  EXPECT_EQ(verdict_on_links([](int a, int b) { return a / 2 == 1 || b / 2 == 1; }), "b");
  EXPECT_EQ(verdict_on_links([](int a, int b) { return a == 3 || b == 3; }), "rank 3 on b");
  EXPECT_EQ(verdict_on_links([](int a, int b) { return a == 0 && b == 4; }),
            "The link from rank 0 on a to rank 4 on c");
}

using Kind = Action::Kind;
using Work = std::tuple<bool, int, int>;  // Backward, micro-batch, chunk.

// Plays a schedule on the strictest transport: a transfer happens only when it is the next action
// at both its ends. That runs to the end only if all stages have their transfers in one order.
void play(const Layout& layout, int micro_batches, bool with_backward) {
  const auto schedule = make_schedule(layout, micro_batches, with_backward);
  std::vector<size_t> next(layout.pp);
  std::vector<int> in_flight(layout.pp);
  std::set<Work> computed;
  std::set<Work> received;
  for (bool moved = true; std::exchange(moved, false);) {
    for (int stage = 0; stage < layout.pp; ++stage) {
      if (next[stage] == schedule[stage].size()) continue;
      const Action& a = schedule[stage][next[stage]];
      const Work work{a.backward, a.micro_batch, a.chunk};
      ASSERT_EQ(a.chunk % layout.pp, stage);
      if (a.kind == Kind::kReceive) continue;
      if (a.kind == Kind::kSend) {
        const int peer = a.peer_chunk() % layout.pp;
        ASSERT_LT(next[peer], schedule[peer].size());
        const Action& b = schedule[peer][next[peer]];
        if (b.kind != Kind::kReceive || b.peer_chunk() % layout.pp != stage) continue;
        ASSERT_EQ(Work(b.backward, b.micro_batch, b.peer_chunk()), work);
        ASSERT_TRUE(computed.contains(work));
        ASSERT_TRUE(received.emplace(b.backward, b.micro_batch, b.chunk).second);
        ++next[peer];
      } else {
        const bool starts_here = a.chunk == (a.backward ? layout.chunks() - 1 : 0);
        ASSERT_TRUE(starts_here || received.contains(work));
        ASSERT_TRUE(!a.backward || computed.contains({false, a.micro_batch, a.chunk}));
        ASSERT_LT(a.micro_batch, micro_batches);
        ASSERT_TRUE(computed.insert(work).second);
        if (with_backward) in_flight[stage] += a.backward ? -1 : 1;
        const int later = layout.pp - 1 - stage;
        ASSERT_LE(in_flight[stage],
                  1 + (layout.vpp == 1 ? later : 2 * later + (layout.vpp - 1) * layout.pp));
      }
      ++next[stage];
      moved = true;
    }
  }
  for (int stage = 0; stage < layout.pp; ++stage) EXPECT_EQ(next[stage], schedule[stage].size());
  EXPECT_EQ(std::ssize(computed), micro_batches * layout.chunks() * (with_backward ? 2 : 1));
}

TEST(Schedule, DoesEverythingOnceInOrderAndWithinItsMemory) {
  for (int pp = 1; pp <= 8; ++pp) {
    for (int vpp = 1; vpp <= (pp > 1 ? 4 : 1); ++vpp) {
      for (int micro_batches = 1; micro_batches <= 4 * pp; ++micro_batches) {
        if (vpp > 1 && micro_batches % pp != 0) continue;
        const Layout layout{.pp = pp, .vpp = vpp};
        SCOPED_TRACE(layout.text() + " with " + std::to_string(micro_batches));
        play(layout, micro_batches, true);
        play(layout, micro_batches, false);
      }
    }
  }
}

float value_at(const Region& region, int64_t i) {
  const int64_t row = region.row + i / region.cols;
  return static_cast<float>(region.name[0] * 10000 + row * 100 + region.col + i % region.cols);
}

TEST(Bucket, ShardsOfAnyNumberJoinIntoThePieces) {
  const Weight a{"a", 40, 37};
  const Weight b{"b", 9, 37};
  const Weight c{"c", 21, 50};
  const Weight d{"d", 1, 90, Weight::Form::kVector};
  Unit unit;
  unit.add({.rows = 32, .cols = 37, .pieces = {{a, 20, 0, 20, 37}, {b, 0, 0, 9, 37}}});  // Padded.
  unit.add(
      {.rows = 21, .cols = 25, .pieces = {{c, 0, 25, 21, 25}}, .placement = Placement::kSplit});
  unit.add({.rows = 1, .cols = 90, .pieces = {{d, 0, 0, 1, 90}}});
  std::vector<const Parameter*> parameters;
  parameters.reserve(unit.parameters.size());
  for (const Parameter& parameter : unit.parameters) parameters.push_back(&parameter);

  for (const int ranks : {1, 2, 3, 7, 32}) {
    RegionSource source;
    int64_t owned_in_all = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      SilentCommunicator group(rank, ranks);
      const Bucket bucket(parameters, unit, group, format_for(DType::kF32), Homes::under_zero(1));
      const Tensor whole = Tensor::on_host(DType::kF32, 1, bucket.size);
      for (const auto& [parameter, offset, size, held, moments] : bucket.members) {
        auto* to = whole.data<float>() + offset;
        for (const Piece& piece : parameter->pieces) {
          for (int64_t i = 0; i < piece.region().size(); ++i) *to++ = value_at(piece.region(), i);
        }
      }
      for (const Bucket::Owned& owned : bucket.owned()) {
        const Region& region = owned.region;
        ASSERT_LE(owned.offset + region.size(), bucket.shard_size);
        const Tensor values = bucket.shard_of(whole).slice_cols(owned.offset, region.size());
        source.add(region, [values, region] { return values.reshape(region.rows, region.cols); });
        owned_in_all += region.size();
      }
    }
    EXPECT_EQ(owned_in_all, 29 * 37 + 21 * 25 + 90);
    for (const Parameter* parameter : parameters) {
      for (const Piece& piece : parameter->pieces) {
        const std::vector<float> values = to_floats(source.read(piece.region(), DType::kF32));
        for (int64_t i = 0; i < piece.region().size(); ++i) {
          ASSERT_EQ(values[i], value_at(piece.region(), i)) << ranks << " ranks";
        }
      }
    }
    EXPECT_ANY_THROW(source.read(a.whole(), DType::kF32));
  }
}

TEST(Launch, FindsTheFirstOfSlurmsHosts) {
  EXPECT_EQ(first_slurm_host("gpu-a"), "gpu-a");
  EXPECT_EQ(first_slurm_host("gpu[07-09,12],login"), "gpu07");
  EXPECT_EQ(first_slurm_host("login,gpu[1-2]"), "login");
  EXPECT_EQ(first_slurm_host("rack[2,4]-node[10-11].lan"), "rack2-node10.lan");
}

}  // namespace
}  // namespace weft
