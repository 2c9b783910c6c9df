// Each test runs in two fresh processes, since the plugin reads its variables once.

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <climits>
#include <cstring>
#include <random>

#include "core/units.h"
#include "driver.h"
#include "fabric/discovery/host.h"
#include "stand_in/stand_in.h"

// libfabric 1.17 loses a few hundred bytes when an endpoint closes while a peer is connecting to
// it.
extern "C" const char* __lsan_default_suppressions() { return "leak:libfabric.so"; }

namespace weft::fabric::driver {
namespace {

using namespace std::chrono_literals;
using nccl::Result;

struct Setting {
  const char* name;
  Variables variables;
};
void PrintTo(const Setting& setting, std::ostream* to) { *to << setting.name; }

const std::string kStandIn = in_build("tests/libstand-in.so");
const Setting kStockTcp = {"tcp", {{"FI_PROVIDER", "tcp"}, {"WEFT_NET_CONNECTIONS", "1"}}};
// Elsewhere, most of a test's time would go to clearing libfabric's buffers.
constexpr std::pair kSmallBuffers = {"FI_OFI_RXM_BUFFER_SIZE", "1024"};
const Setting kTcp = {"tcp",
                      {{"FI_PROVIDER", "tcp"}, {"WEFT_NET_CONNECTIONS", "1"}, kSmallBuffers}};
const Setting kStriped = {"striped",
                          {{"FI_PROVIDER", "tcp"}, {"WEFT_NET_CONNECTIONS", "3"}, kSmallBuffers}};
const Setting kShm = {"shm", {{"FI_PROVIDER", "shm"}}};
const Setting kRails = {"rails",
                        {{"FI_PROVIDER", "tcp"},
                         {"WEFT_LIBFABRIC", kStandIn},
                         {"WEFT_NET_INTERFACES", "fake"},
                         {"WEFT_NET_RAILS", "2"},
                         kSmallBuffers}};
constexpr auto kShortTimeout = 2000ms;

Setting impatient(Setting setting) {
  setting.variables.emplace_back("WEFT_NET_TIMEOUT", fmt::format("{}", kShortTimeout / 1s));
  return setting;
}

void on_both_sides(const Setting& setting, const std::function<void(Side)>& work,
                   int second_status = 0) {
  const auto statuses = run_pair(setting.variables, [&](Side side) {
    work(side);
    return testing::Test::HasFailure() ? 1 : 0;
  });
  EXPECT_EQ(statuses, (std::array{0, second_status}));
}

bool has_warned(std::string_view part) { return Warnings::all().find(part) != std::string::npos; }

// Tests a request until it has finished or failed.
Result outcome(const nccl::FinishingCalls& calls, void* request, int* bytes = nullptr) {
  if (request == nullptr) fail("a request was not taken");
  for (int done = 0;; std::this_thread::sleep_for(200us)) {
    const Result result = calls.test(request, &done, bytes);
    if (result != Result::kSuccess || done != 0) return result;
  }
}

int wait(const Session& session, void* request) {
  int bytes = -1;
  require(outcome(session.net.finishing, request, &bytes));
  return bytes;
}

// Zeros, registered with a connection. Pages that are never written cost nothing.
struct Block {
  Block(const Session& session, void* with, size_t size, int kind = nccl::kHostMemory)
      : calls(session.net.memory), connection(with), bytes(size) {
    data = static_cast<char*>(
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    require(calls.register_memory(connection, data, bytes, kind, &memory));
  }
  Block(const Block&) = delete;
  ~Block() {
    EXPECT_EQ(calls.deregister(connection, memory), Result::kSuccess);
    munmap(data, bytes);
  }

  const nccl::MemoryCalls& calls;
  void* connection;
  size_t bytes;
  char* data;
  void* memory = nullptr;
};

// The same in both processes, and never 0. Message i is a run of it from the i-th byte.
std::string_view pattern(size_t message, size_t bytes) {
  static const std::string kBytes = [] {
    std::mt19937_64 random(1);
    std::string made(4 * kMiB, 0);
    for (size_t i = 0; i < made.size(); i += 8) {
      const uint64_t word = random() | 0x0101010101010101;
      std::memcpy(&made[i], &word, 8);
    }
    return made;
  }();
  return std::string_view(kBytes).substr(message, bytes);
}

// Both sides send all of `sizes` at once, into receives that are `spare` bytes larger and are
// posted after `delay`.
void exchange(const Session& session, const Duplex& duplex, const std::vector<size_t>& sizes,
              size_t spare, std::chrono::milliseconds delay = 0ms) {
  const size_t largest = std::ranges::max(sizes);
  const size_t slot = largest + spare + 1;
  const Block out(session, duplex.out, largest + sizes.size());
  const Block in(session, duplex.in, slot * sizes.size());
  pattern(0, out.bytes).copy(out.data, out.bytes);
  std::vector<void*> sends, receives;
  for (size_t i = 0; i < sizes.size(); ++i) {
    sends.push_back(session.send(duplex.out, out.data + i, sizes[i], out.memory));
  }
  std::this_thread::sleep_for(delay);
  for (size_t i = 0; i < sizes.size(); ++i) {
    receives.push_back(session.receive(duplex.in, in.data + i * slot, sizes[i] + spare, in.memory));
  }
  if (sizes.size() == nccl::kRequestsInFlight) {
    EXPECT_EQ(session.send(duplex.out, out.data, 1, out.memory), nullptr);
    EXPECT_EQ(session.receive(duplex.in, in.data, 1, in.memory), nullptr);
  }
  for (size_t i = sizes.size(); i-- > 0;) {
    EXPECT_EQ(wait(session, receives[i]), sizes[i]);
    EXPECT_TRUE(std::string_view(in.data + i * slot, sizes[i]) == pattern(i, sizes[i])) << sizes[i];
    EXPECT_EQ(in.data[i * slot + sizes[i]], 0);
  }
  for (size_t i = 0; i < sizes.size(); ++i) EXPECT_EQ(wait(session, sends[i]), sizes[i]);
}

class Net : public testing::TestWithParam<Setting> {};
class RealNet : public Net {};
INSTANTIATE_TEST_SUITE_P(, Net, testing::Values(kStockTcp, kStriped, kShm, kRails),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, RealNet, testing::Values(kTcp, kShm), testing::PrintToStringParamName());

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
      side.meet();
      if (!side.is_first) raise(SIGKILL);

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
      side.meet();
      if (!side.is_first) raise(SIGKILL);
      for (void* request : requests) {
        EXPECT_EQ(outcome(session.net.finishing, request), Result::kRemoteError);
      }
    }
    session.close(duplex);
  };
  on_both_sides(impatient(kStriped), work, SIGKILL);
}

TEST(NetFailure, ALaneThatLosesDataIsAnErrorThoughThePeerAnswers) {
  on_both_sides(impatient(kRails), [](Side side) {
    const Session session;
    const Duplex duplex = session.join(side);
    symbol_in<StandIn>(kStandIn, "stand_in").loses_data = true;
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
    symbol_in<StandIn>(kStandIn, "stand_in").loses_data = false;
    const Duplex fresh = session.join(side);
    exchange(session, fresh, {8}, 0);
    session.close(fresh);
    session.close(duplex);
  });
}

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

TEST(NetFailure, APeerThatNeverAnswersOrNeverComesIsAnError) {
  Setting setting = kTcp;
  setting.variables.emplace_back("WEFT_NET_TIMEOUT", "0.2");
  const auto work = [](Side side) {
    const Session session;
    HandleBytes handle;
    void* listener = nullptr;
    require(session.net.listen(session.context, 0, handle.data(), &listener));
    handle = side.swap(handle);
    if (!side.is_first) raise(SIGKILL);
    EXPECT_THROW(side.meet(), Error);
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
  };
  on_both_sides(setting, work, SIGKILL);
}

TEST(NetInterface, BadCallsGetAResultAndAWarning) {
  on_both_sides(kTcp, [](Side side) {
    const auto& net = net_plugin<nccl::NetV11>("ncclNetPlugin_v11");
    void* made = &side;
    setenv("WEFT_NET_RAILS", "many", 1);
    EXPECT_EQ(net.init(&made, 1, nullptr, Warnings::log, nullptr), Result::kInvalidArgument);
    EXPECT_TRUE(has_warned("WEFT_NET_RAILS is \"many\""));
    EXPECT_EQ(net.finalize(made), Result::kSuccess);
    unsetenv("WEFT_NET_RAILS");

    const Session session;
    const Duplex duplex = session.join(side);
    HandleBytes bytes;
    nccl::PropertiesV11 properties;
    for (const Result result : {
             net.properties(1, &properties),
             net.listen(session.context, -1, bytes.data(), &made),
             net.accept(nullptr, &made, nullptr),
             net.memory.register_memory(duplex.out, bytes.data(), 8, nccl::kGpuMemory, &made),
             net.memory.register_dma_buf(duplex.out, bytes.data(), 8, nccl::kHostMemory, 0, 0,
                                         &made),
             net.send(duplex.in, bytes.data(), 8, 0, nullptr, nullptr, &made),
             net.send(duplex.out, bytes.data(), 4 * kGiB + 1, 0, nullptr, nullptr, &made),
             net.receive(duplex.in, 2, nullptr, nullptr, nullptr, nullptr, nullptr, &made),
         }) {
      EXPECT_EQ(result, Result::kInvalidArgument);
    }
    EXPECT_TRUE(has_warned("lo can't register GPU memory: tcp moves bytes with the processor"));
    exchange(session, duplex, {8}, 0);
    session.close(duplex);
  });
}

TEST(NetInterface, ItDescribesTcpForbidsLlAndLeavesSignalsAlone) {
  on_both_sides(kTcp, [](Side side) {
    side.is_first ? unsetenv("NCCL_PROTO") : setenv("NCCL_PROTO", "LL", 1);
    const auto handler = [](int number) {
      struct sigaction action{};
      sigaction(number, nullptr, &action);
      return action.sa_handler;
    };
    const std::array before = {handler(SIGINT), handler(SIGTERM), handler(SIGSEGV)};
    const Session session;
    EXPECT_EQ(before, (std::array{handler(SIGINT), handler(SIGTERM), handler(SIGSEGV)}));
    EXPECT_STREQ(std::getenv("NCCL_PROTO"), side.is_first ? "Simple" : "LL");
    EXPECT_EQ(has_warned("can give wrong values"), !side.is_first);

    int count = 0;
    nccl::PropertiesV11 properties;
    require(session.net.devices(&count));
    require(session.net.properties(0, &properties));
    EXPECT_STREQ(session.net.name, "weft");
    EXPECT_EQ(count, 1);
    EXPECT_STREQ(properties.v9.name, "lo");
    EXPECT_EQ(properties.v9.pci_path, nullptr);
    EXPECT_EQ(properties.v9.memory_kinds, nccl::kHostMemory);
    EXPECT_EQ(properties.v9.registration_is_global, 1);
    EXPECT_EQ(properties.v9.largest_transfer, 4 * kGiB);
  });
}

// Where v10 has an argument more than v9, `kConfig` is one null, and otherwise nothing.
template <class Plugin, class Properties, class Size, auto... kConfig>
void drive_older(const Side& side, const char* symbol) {
  const auto& net = net_plugin<Plugin>(symbol);
  require(net.init(Warnings::log, kConfig...));
  Properties properties;
  require(net.properties(0, &properties));
  EXPECT_STREQ(properties.name, "lo");
  EXPECT_EQ(properties.speed_mbps, 10'000);
  EXPECT_EQ(properties.most_grouped_receives, 1);
  HandleBytes handle;
  void *listener = nullptr, *memory = nullptr, *sent = nullptr, *received = nullptr;
  require(net.listen(0, handle.data(), &listener));
  handle = side.swap(handle);
  const Duplex duplex = connect_and_accept(
      [&](void** out) { return net.connect(0, kConfig..., handle.data(), out, nullptr); },
      [&](void** in) { return net.accept(listener, in, nullptr); });
  char text[16] = "woven";
  void* into = text + 8;
  Size room = 8;
  int tag = 0, bytes = 0;
  require(net.memory.register_memory(duplex.in, text, sizeof text, nccl::kHostMemory, &memory));
  require(net.receive(duplex.in, 1, &into, &room, &tag, &memory, kConfig..., &received));
  require(net.send(duplex.out, text, 5, tag, memory, kConfig..., &sent));
  require(outcome(net.finishing, sent));
  require(outcome(net.finishing, received, &bytes));
  EXPECT_EQ(std::string_view(text + 8, bytes), "woven");
  require(net.memory.deregister(duplex.in, memory));
  require(net.finishing.close_send(duplex.out));
  require(net.finishing.close_receive(duplex.in));
  require(net.finishing.close_listener(listener));
}

TEST(NetInterface, OlderVersionsCarryMessages) {
  on_both_sides(kTcp, [](Side side) {
    drive_older<nccl::NetV8, nccl::PropertiesV8, int>(side, "ncclNetPlugin_v8");
    drive_older<nccl::NetV9, nccl::PropertiesV9, size_t>(side, "ncclNetPlugin_v9");
    drive_older<nccl::NetV10, nccl::PropertiesV9, size_t, nullptr>(side, "ncclNetPlugin_v10");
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

TEST(NetOnAStandIn, GpuMemoryIsCachedStripedAndFlushed) {
  on_both_sides(kRails, [](Side side) {
    unsetenv("NCCL_PROTO");
    const Session session;
    const nccl::NetV11& net = session.net;
    const auto& seen = symbol_in<StandIn>(kStandIn, "stand_in");
    EXPECT_EQ(std::getenv("NCCL_PROTO"), nullptr);
    nccl::PropertiesV11 properties;
    require(net.properties(0, &properties));
    const bool has_dma_buf = read_host().kernel >= Version{5, 12};
    EXPECT_EQ(properties.v9.memory_kinds,
              nccl::kHostMemory | nccl::kGpuMemory | (has_dma_buf ? nccl::kDmaBuf : 0));
    EXPECT_EQ(properties.v9.largest_transfer, 8 * kMiB);

    const Duplex duplex = session.join(side);
    constexpr int kRailCount = 2;
    {
      const Block gpu(session, duplex.in, 6 * kMiB, nccl::kGpuMemory);
      const auto registrations_for = [&](char* data, size_t bytes, int kind) {
        const int before = seen.registrations;
        void* memory = nullptr;
        require(net.memory.register_memory(duplex.out, data, bytes, kind, &memory));
        require(net.memory.deregister(duplex.out, memory));
        return seen.registrations - before;
      };
      EXPECT_EQ(seen.gpu_registrations, kRailCount);
      EXPECT_EQ(registrations_for(gpu.data + 100, 100, nccl::kGpuMemory), 0);
      EXPECT_EQ(registrations_for(gpu.data + 100, gpu.bytes, nccl::kGpuMemory), kRailCount);
      for (int again = 0; again < 2; ++again) {  // Nothing stays once its last user has gone.
        EXPECT_EQ(registrations_for(gpu.data, 100, nccl::kHostMemory), kRailCount);
      }

      void* data = gpu.data + 3 * kMiB;
      void* memory = gpu.memory;
      pattern(0, 3 * kMiB).copy(gpu.data, 3 * kMiB);
      void* sent = session.send(duplex.out, gpu.data, 3 * kMiB, memory);
      int bytes = wait(session, session.receive(duplex.in, data, 3 * kMiB, memory));
      wait(session, sent);
      EXPECT_TRUE(std::string_view(static_cast<char*>(data), bytes) == pattern(0, 3 * kMiB));
      EXPECT_GT(std::min<int>(seen.sends[0], seen.sends[1]), 0);
      EXPECT_GT(seen.refusals, 0);
      void* flush = nullptr;
      require(net.finishing.flush(duplex.in, 1, &data, &bytes, &memory, &flush));
      wait(session, flush);
      EXPECT_EQ(seen.reads, kRailCount);
      EXPECT_EQ(net.send(duplex.out, data, 4 * kMiB, 0, memory, nullptr, &sent),
                Result::kInvalidArgument);
    }
    if (has_dma_buf) {
      char buffer[64] = "";
      void *data = buffer + 8, *memory = nullptr, *flush = nullptr;
      int bytes = 8;
      require(
          net.memory.register_dma_buf(duplex.in, buffer, 64, nccl::kGpuMemory, 4096, 0, &memory));
      EXPECT_EQ(seen.dma_buf_registrations, kRailCount);
      require(net.finishing.flush(duplex.in, 1, &data, &bytes, &memory, &flush));
      wait(session, flush);
      require(net.memory.deregister(duplex.in, memory));
    }
    session.close(duplex);
  });
}

}  // namespace
}  // namespace weft::fabric::driver
