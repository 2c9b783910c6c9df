// Bad calls, a NIC's properties, and the older versions of NCCL's interface.

#include "net/harness.h"

namespace weft::fabric::driver {
namespace {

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

}  // namespace
}  // namespace weft::fabric::driver
