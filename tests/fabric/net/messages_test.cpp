// Messages of every size, over many connections and lanes.

#include <sys/mman.h>

#include <climits>
#include <random>

#include "net/harness.h"

namespace weft::fabric::driver {
namespace {

TEST_P(Net, MessagesArriveWholeAndInOrder) {
  on_both_sides(GetParam(), [](Side side) {
    const Session session;
    const Duplex duplex = session.join(side);
    constexpr size_t kCut = 2 * kLeastStripe;
    const std::vector<size_t> edges = {0, 1, 4097, kCut - 1, kCut, kCut + 1, 0, 3 * kMiB + 5};
    exchange(session, duplex, edges, 0);
    exchange(session, duplex, edges, kMiB, 100ms);
    std::mt19937 random(2);
    for (int round = 0; round < 9; ++round) {  // Past the 256 numbers that a tag holds.
      std::vector<size_t> sizes(nccl::kRequestsInFlight);
      for (size_t& size : sizes) size = random() % (size_t{1} << random() % (round == 0 ? 21 : 14));
      exchange(session, duplex, sizes, round);
    }
    session.close(duplex);
    EXPECT_EQ(Warnings::all(), "");
  });
}

// Makes a block cheap to receive into: all its windows but the last share the same pages, apart
// from the first page of each.
void fold(const Block& block, size_t window) {
  const size_t page = getpagesize();
  const int file = memfd_create("window", 0);
  ASSERT_EQ(ftruncate(file, window), 0);
  for (size_t at = 0; at + window <= block.bytes; at += window) {
    ASSERT_NE(mmap(block.data + at + page, window - page, PROT_READ | PROT_WRITE,
                   MAP_SHARED | MAP_FIXED | MAP_POPULATE, file, 0),
              MAP_FAILED);
  }
  close(file);
}

TEST_P(RealNet, AMessagePassesTwoGibibytes) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer would keep 8 GiB of notes on it";
#endif
  on_both_sides(GetParam(), [](Side side) {
    constexpr size_t kBytes = 2 * kGiB + 12345;
    constexpr size_t kStep = 8 * kMiB;
    const Session session;
    const Duplex duplex = session.join(side);
    {
      void* connection = side.is_first ? duplex.out : duplex.in;
      const Block block(session, connection, kBytes + 1);
      std::vector<size_t> marks = {kBytes - 8};
      for (size_t at = 0; at < kBytes - 16; at += kStep) marks.push_back(at);
      if (side.is_first) {
        for (size_t i = 0; i < marks.size(); ++i) pattern(i, 8).copy(block.data + marks[i], 8);
      } else {
        fold(block, kStep);
      }
      void* request = side.is_first
                          ? session.send(connection, block.data, kBytes, block.memory)
                          : session.receive(connection, block.data, kBytes + 1, block.memory);
      EXPECT_EQ(wait(session, request), INT_MAX);
      for (size_t i = 0; i < marks.size(); ++i) {
        EXPECT_EQ(std::string_view(block.data + marks[i], 8), pattern(i, 8));
      }
    }
    session.close(duplex);
  });
}

TEST_P(Net, ManyConnectionsKeepTheirMessagesApart) {
  on_both_sides(GetParam(), [](Side side) {
    constexpr int kConnections = 64, kEach = 4, kThreads = 4;
    const Session sessions[2];
    std::vector<Duplex> all;
    all.reserve(kConnections);
    for (int i = 0; i < kConnections; ++i) all.push_back(sessions[i % 2].join(side));
    const Session& session = sessions[0];
    {
      // All is sent before anything is received, and it is received in the opposite order.
      const Block out(session, all[0].out, 4096), in(session, all[0].in, 4096);
      pattern(0, out.bytes).copy(out.data, out.bytes);
      std::vector<void*> sends;
      sends.reserve(kConnections * kEach);
      for (int i = 0; i < kConnections * kEach; ++i) {
        sends.push_back(session.send(all[i / kEach].out, out.data + i, 100, out.memory));
      }
      side.meet();
      for (int c = kConnections - 1; c >= 0; --c) {
        for (int i = c * kEach; i < (c + 1) * kEach; ++i) {
          EXPECT_EQ(wait(session, session.receive(all[c].in, in.data, in.bytes, in.memory)), 100);
          EXPECT_EQ(std::string_view(in.data, 100), pattern(i, 100));
        }
      }
      for (void* request : sends) wait(session, request);
    }
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int t = 0; t < kThreads; ++t) {
      threads.emplace_back([&, t] {
        for (int c = t; c < kConnections; c += kThreads) {
          exchange(session, all[c], {size_t(c), size_t(c % 9 == 0 ? 600 * kKiB : 5000)}, 1);
          session.close(all[c]);
        }
      });
    }
  });
}

TEST(NetInterface, EndsWithUnlikeSettingsAgree) {
  on_both_sides(kStriped, [](Side side) {
    if (side.is_first) setenv("WEFT_NET_CONNECTIONS", "2", 1);
    if (side.is_first) setenv("WEFT_NET_DOMAIN_PER_THREAD", "1", 1);
    const Session session;
    const Duplex duplex = session.join(side);
    exchange(session, duplex, {3 * kMiB, 1, 2 * kMiB}, 0);
    session.close(duplex);
  });
}

}  // namespace
}  // namespace weft::fabric::driver
