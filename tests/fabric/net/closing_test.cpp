// What a close leaves to the peer, and to the other connections.

#include "net/harness.h"

namespace weft::fabric::driver {
namespace {

TEST_P(RealNet, WhatWasSentBeforeACloseArrivesAndTheRestFailsAtOnce) {
  on_both_sides(GetParam(), [](Side side) {
    const Session session;
    const Duplex closed = session.join(side), other = session.join(side);
    if (side.is_first) {
      {
        const Block out(session, closed.out, 8), in(session, closed.in, 8);
        wait(session, session.send(closed.out, out.data, 8, out.memory));
        session.receive(closed.in, in.data, 8, in.memory);  // It is taken back.
      }
      session.close(closed);
      side.meet();
    } else {
      side.meet();
      {
        const Block in(session, closed.in, 8);
        EXPECT_EQ(wait(session, session.receive(closed.in, in.data, 8, in.memory)), 8);
        EXPECT_EQ(outcome(session.net.finishing, session.receive(closed.in, in.data, 8, in.memory)),
                  Result::kRemoteError);
        EXPECT_TRUE(has_warned("has closed the connection")) << Warnings::all();
      }
      session.close(closed);
    }
    exchange(session, other, {1, kMiB}, 0);
    session.close(other);
  });
}

TEST(NetClosing, AStallWhileAReceiveIsTakenBackHarmsNoOtherConnection) {
  on_both_sides(kRails, [](Side side) {
    const Session session;
    const Duplex closed = session.join(side), other = session.join(side);
    stand_in().stalls_after_cancel = true;
    {
      const Block in(session, closed.in, 8);
      void* request = session.receive(closed.in, in.data, 8, in.memory);
      for (int done = 0; stand_in().receives == 0;) {
        require(session.net.finishing.test(request, &done, nullptr));
      }
      side.meet();
    }
    session.close(closed);
    exchange(session, other, {8}, 0);
    session.close(other);
  });
}

TEST(NetClosing, NoThreadGetsItsMemoryBackBeforeTheEndpointHasClosed) {
  on_both_sides(kRails, [](Side side) {
    setenv("WEFT_NET_RAILS", "1", 1);
    const Session session;
    const std::array duplexes = {session.join(side), session.join(side)};
    stand_in().loses_data = stand_in().closes_slowly = true;
    stand_in().closed_endpoints = 0;
    std::optional<Block> blocks[2];
    for (const int i : {0, 1}) {
      const Block& block = blocks[i].emplace(session, duplexes[i].out, 8);
      void* request = session.send(duplexes[i].out, block.data, 8, block.memory);
      for (int done = 0; stand_in().losses == i;) {
        require(session.net.finishing.test(request, &done, nullptr));
      }
    }
    side.meet();
    const auto give_up = [&](int i) {
      std::this_thread::sleep_for(i * 50ms);  // The second is still waiting when the first shuts.
      blocks[i].reset();
      EXPECT_EQ(stand_in().closed_endpoints, 1);
    };
    {
      const std::jthread first(give_up, 0), second(give_up, 1);
    }
    stand_in().closes_slowly = false;
    for (const Duplex& duplex : duplexes) session.close(duplex);
  });
}

TEST(NetClosing, AGoodbyeThatFindsNoMemoryIsOnlyAWarning) {
  on_both_sides(kRails, [](Side side) {
    const Session session;
    std::array<Duplex, 8> duplexes;
    for (Duplex& duplex : duplexes) duplex = session.join(side);
    side.meet();
    // So each goodbye keeps its buffer, and soon one needs a new one.
    stand_in().is_stuck = stand_in().has_no_memory = true;
    for (const Duplex& duplex : duplexes) session.close(duplex);
    EXPECT_TRUE(has_warned("see ulimit -l")) << Warnings::all();
  });
}

}  // namespace
}  // namespace weft::fabric::driver
