// Handles, first messages, and peers that never come.

#include <netinet/in.h>

#include <cstring>

#include "net/harness.h"

namespace weft::fabric::driver {
namespace {

TEST_P(RealNet, MalformedHandlesAndFirstMessagesAreRefused) {
  on_both_sides(GetParam(), [](Side side) {
    const Session session;
    const nccl::NetV11& net = session.net;
    HandleBytes own;
    void* listener = nullptr;
    require(net.listen(session.context, 0, own.data(), &listener));
    const HandleBytes given = side.swap(own);
    const auto connect = [&](HandleBytes handle) {
      void* connection = nullptr;
      Result result = Result::kSuccess;
      for (; result == Result::kSuccess && connection == nullptr;
           std::this_thread::sleep_for(1ms)) {
        result = net.connect(session.context, 0, handle.data(), &connection, nullptr);
      }
      return result;
    };
    Handle handle;
    std::memcpy(&handle, given.data(), sizeof handle);
    const auto resealed = [&](uint64_t Handle::* field) {
      Handle changed = handle;
      ++(changed.*field);
      changed.seal = seal_of(changed);
      HandleBytes bytes{};
      std::memcpy(bytes.data(), &changed, sizeof changed);
      return bytes;
    };
    EXPECT_EQ(connect({}), Result::kInvalidArgument);
    for (size_t i = 0; i < sizeof(Handle); ++i) {
      HandleBytes damaged = given;
      damaged[i] ^= 1;
      EXPECT_EQ(connect(damaged), Result::kInvalidArgument) << i;
    }
    EXPECT_EQ(connect(resealed(&Handle::dialect)), Result::kInvalidArgument);
    EXPECT_TRUE(has_warned("the same FI_PROVIDER"));
    EXPECT_EQ(connect(resealed(&Handle::token)), Result::kRemoteError);
    EXPECT_TRUE(has_warned("refused the connection"));

    Bare stranger;
    stranger.aim_at(handle.mailbox);
    Note hello = {.token = handle.token, .rails = 1, .lanes = 1, .addresses = {stranger.address()}};
    const auto say = [&](const void* data, size_t bytes) {
      stranger.send(data, bytes);
      stranger.wait_until_pending(0);
    };
    say(&hello, sizeof hello);  // Unsealed.
    say("hello", 5);
    hello.lanes = kMostLanes + 1;
    hello.seal = seal_of(hello);
    say(&hello, sizeof hello);
    void* connection = nullptr;
    while (!has_warned("it asks for 9 lanes")) {
      require(net.accept(listener, &connection, nullptr));
      std::this_thread::sleep_for(1ms);
    }
    EXPECT_EQ(connection, nullptr);
    EXPECT_TRUE(has_warned("refused a malformed message"));
    say(pattern(0, 2000).data(), 2000);  // Last, since tcp then drops the stranger.

    const Duplex duplex = session.join(side);
    exchange(session, duplex, {8}, 0);
    session.close(duplex);
    require(net.finishing.close_listener(listener));
  });
}

// A socket that takes a dead peer's port and doesn't listen, so that no other test answers there.
int keep_port(const HandleBytes& handle) {
  sockaddr_in address{};
  std::memcpy(&address, &handle[offsetof(Handle, mailbox)], sizeof address);
  const int keeper = socket(AF_INET, SOCK_STREAM, 0);
  // This fails where the dead one's connections linger, and they keep the port as well.
  std::ignore = bind(keeper, reinterpret_cast<const sockaddr*>(&address), sizeof address);
  return keeper;
}

TEST(NetFailure, APeerThatNeverAnswersOrNeverComesIsAnError) {
  Setting setting = kTcp;
  setting.variables.emplace_back("WEFT_NET_TIMEOUT", "0.2");
  const auto work = [](Side side) {
    const Session session;
    HandleBytes handle;
    void* listener = nullptr;
    require(session.net.listen(session.context, 0, handle.data(), &listener));
    handle = side.swap(handle);
    kill_second(side);
    const int keeper = keep_port(handle);
    const auto first_failure = [](const auto& call) {
      void* connection = nullptr;
      while (call(&connection) == Result::kSuccess) std::this_thread::sleep_for(1ms);
      EXPECT_EQ(connection, nullptr);
    };
    first_failure([&](void** out) {
      return session.net.connect(session.context, 0, handle.data(), out, nullptr);
    });
    EXPECT_TRUE(has_warned("did not answer in 0.2 s")) << Warnings::all();
    first_failure([&](void** in) { return session.net.accept(listener, in, nullptr); });
    EXPECT_TRUE(has_warned("no peer connected in 2 s"));
    require(session.net.finishing.close_listener(listener));
    close(keeper);
  };
  on_both_sides(setting, work, SIGKILL);
}

// A process may get a dead one's address, and with it the messages of that one's peers.
TEST(NetConnecting, TwoProcessesNumberTheirConnectionsApart) {
  on_both_sides(kTcp, [](Side side) {
    const Session session;
    HandleBytes bytes;
    void* listener = nullptr;
    require(session.net.listen(session.context, 0, bytes.data(), &listener));
    Handle handle;
    std::memcpy(&handle, bytes.data(), sizeof handle);
    Bare peer;
    peer.aim_at(handle.mailbox);
    Note hello = {.token = handle.token, .rails = 1, .lanes = 1, .addresses = {peer.address()}};
    hello.seal = seal_of(hello);
    Note answer{};
    peer.receive(&answer, sizeof answer);
    peer.send(&hello, sizeof hello);
    peer.wait_until_pending(0);
    EXPECT_EQ(answer.kind, Note::Kind::kWelcome);
    EXPECT_NE(answer.from, side.swap(answer.from));  // But for once in 2^24 runs.
    require(session.net.finishing.close_listener(listener));
  });
}

}  // namespace
}  // namespace weft::fabric::driver
