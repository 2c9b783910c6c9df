// A lost peer or message is an error, and never a hang.

#include "net/harness.h"

namespace weft::fabric::driver {
namespace {

TEST_P(RealNet, ASlowPeerIsWaitedForAndAKilledOneIsAnError) {
  const auto work = [](Side side) {
    const Session session;
    const Duplex duplex = session.join(side);
    {
      const Block out(session, duplex.out, 8 * kMiB), in(session, duplex.in, 1);
      if (!side.is_first) std::this_thread::sleep_for(kShortTimeout * 3 / 2);
      void* sent = session.send(duplex.out, out.data, 1, out.memory);
      wait(session, session.receive(duplex.in, in.data, 1, in.memory));
      wait(session, sent);
      kill_second(side);

      std::jthread sender([&] {
        // A provider may take a message or two in before it finds out.
        Result result = Result::kSuccess;
        while (result == Result::kSuccess) {
          result = outcome(session.net.finishing,
                           session.send(duplex.out, out.data, out.bytes, out.memory));
        }
        EXPECT_EQ(result, Result::kRemoteError);
      });
      void* request = session.receive(duplex.in, in.data, 1, in.memory);
      EXPECT_EQ(outcome(session.net.finishing, request), Result::kRemoteError);
      EXPECT_EQ(outcome(session.net.finishing, request), Result::kRemoteError);
      EXPECT_TRUE(has_warned("has been silent for 2 s (WEFT_NET_TIMEOUT)")) << Warnings::all();
    }
    session.close(duplex);
  };
  on_both_sides(impatient(GetParam()), work, SIGKILL);
}

TEST(NetFailure, APeerKilledInMidMessageIsAnError) {
  const auto work = [](Side side) {
    const Session session;
    const Duplex duplex = session.join(side);
    {
      const Block out(session, duplex.out, 256 * kMiB), in(session, duplex.in, 256 * kMiB);
      exchange(session, duplex, {3 * kMiB}, 0);  // Every lane is connected.
      void* requests[] = {session.receive(duplex.in, in.data, in.bytes, in.memory),
                          session.send(duplex.out, out.data, out.bytes, out.memory)};
      kill_second(side);
      for (void* request : requests) {
        EXPECT_EQ(outcome(session.net.finishing, request), Result::kRemoteError);
      }
    }
    session.close(duplex);
  };
  on_both_sides(impatient(kStriped), work, SIGKILL);
}

// The provider has kept the announcement of a large message, and has dropped its sender.
TEST(NetFailure, AReceiveOfWhatADeadPeerBeganToSendIsAnError) {
  const auto work = [](Side side) {
    const Session session;
    const Duplex duplex = session.join(side);
    exchange(session, duplex, {8}, 0);
    {
      void* connection = side.is_first ? duplex.in : duplex.out;
      const Block block(session, connection, kMiB);
      if (!side.is_first) session.send(connection, block.data, kMiB, block.memory);
      kill_second(side);
      std::this_thread::sleep_for(200ms);  // For the provider to find out.
      void* request = session.receive(connection, block.data, kMiB, block.memory);
      EXPECT_EQ(outcome(session.net.finishing, request), Result::kRemoteError);
    }
    session.close(duplex);
  };
  on_both_sides(impatient(kTcp), work, SIGKILL);
}

TEST(NetFailure, AnErrorAboutTheProvidersOwnBufferLeavesItAlone) {
  on_both_sides(kRails, [](Side side) {
    const Session session;
    const Duplex duplex = session.join(side);
    stand_in().blames_itself = true;
    exchange(session, duplex, {8}, 0);
    session.close(duplex);
    EXPECT_FALSE(stand_in().blames_itself);
    EXPECT_EQ(stand_in().own_buffer, StandIn().own_buffer);
  });
}

TEST(NetFailure, ALaneThatLosesDataIsAnErrorThoughThePeerAnswers) {
  on_both_sides(impatient(kRails), [](Side side) {
    const Session session;
    const Duplex duplex = session.join(side);
    stand_in().loses_data = true;
    {
      void* connection = side.is_first ? duplex.out : duplex.in;
      const Block block(session, connection, 8);
      void* request = side.is_first ? session.send(connection, block.data, 8, block.memory)
                                    : session.receive(connection, block.data, 8, block.memory);
      EXPECT_EQ(outcome(session.net.finishing, request), Result::kRemoteError);
      EXPECT_TRUE(has_warned("has not finished a message for 2 s")) << Warnings::all();
      side.meet();
    }
    // The send could not be taken back, so its endpoints are gone. New connections get new ones.
    stand_in().loses_data = false;
    const Duplex fresh = session.join(side);
    exchange(session, fresh, {8}, 0);
    session.close(fresh);
    session.close(duplex);
  });
}

TEST_P(Net, ASendLargerThanItsReceiveIsAnError) {
  on_both_sides(GetParam(), [](Side side) {
    const Session session;
    for (const auto& [bytes, room] : {std::pair<size_t, size_t>{100, 99}, {2 * kMiB, 100}}) {
      // libfabric 1.17's shm never returns from cutting short a message of more than 4 KiB.
      if (GetParam().name == kShm.name && bytes > 4 * kKiB) continue;
      const Duplex duplex = session.join(side);
      {
        void* connection = side.is_first ? duplex.out : duplex.in;
        const Block block(session, connection, bytes);
        if (side.is_first) {
          pattern(0, bytes).copy(block.data, bytes);
          outcome(session.net.finishing, session.send(connection, block.data, bytes, block.memory));
        } else {
          void* request = session.receive(connection, block.data, room, block.memory);
          EXPECT_EQ(outcome(session.net.finishing, request), Result::kRemoteError);
          EXPECT_EQ(block.data[room], 0);
        }
      }
      session.close(duplex);
    }
  });
}

}  // namespace
}  // namespace weft::fabric::driver
