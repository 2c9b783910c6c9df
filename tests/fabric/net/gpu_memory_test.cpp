// Registrations, rails and flushes, on the stand-in.

#include "fabric/discovery/host.h"
#include "net/harness.h"

namespace weft::fabric::driver {
namespace {

TEST(NetOnAStandIn, GpuMemoryIsCachedStripedAndFlushed) {
  on_both_sides(kRails, [](Side side) {
    unsetenv("NCCL_PROTO");
    const Session session;
    const nccl::NetV11& net = session.net;
    const auto& seen = stand_in();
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
