#include <fcntl.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/arena.h"
#include "core/host_memory.h"
#include "core/json.h"
#include "core/parallel.h"
#include "core/random.h"
#include "support/testing.h"

namespace weft::test {
namespace {

template <class T>
void expect_round_trips_and_ties_to_even(uint16_t infinity) {
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = bits_as<T>(bits);
    const float high = bits_as<T>(static_cast<uint16_t>(bits + 1));
    ASSERT_EQ(T(low).bits, bits);
    ASSERT_EQ(T(-low).bits, bits | 0x8000);
    ASSERT_EQ(T(low + (high - low) / 2).bits, bits + bits % 2);
  }
  EXPECT_EQ(T(INFINITY).bits, infinity);
  EXPECT_TRUE(std::isnan(static_cast<float>(T(NAN))));
}

TEST(Numbers, SixteenBitTypesRoundToNearestEven) {
  expect_round_trips_and_ties_to_even<BFloat16>(0x7f80);
  expect_round_trips_and_ties_to_even<Half>(0x7c00);
  EXPECT_EQ(static_cast<float>(Half(65519.0F)), 65504.0F);
  EXPECT_EQ(static_cast<float>(Half(65520.0F)), INFINITY);
}

TEST(Random, NormalValuesHaveUnitVariance) {
  constexpr int kCount = 100000;
  double sum = 0;
  double squares = 0;
  for (int i = 0; i < kCount; ++i) {
    const double value = RandomKey{7}.with("weights").normal(i);
    sum += value;
    squares += value * value;
  }
  EXPECT_NEAR(sum / kCount, 0, 4 / std::sqrt(kCount));  // Four standard errors.
  EXPECT_NEAR(squares / kCount, 1, 4 * std::sqrt(2.0 / kCount));
}

TEST(Arena, PiecesNeverOverlapAndAllComeBack) {
  constexpr int64_t kCapacity = 1 << 20;
  Arena arena(allocate_host(kCapacity), kCapacity);
  std::vector<Tensor> live(32);
  const RandomKey random{1};
  for (int32_t turn = 0; turn < 2000; ++turn) {
    Tensor& piece = live[random.bits(turn) % live.size()];
    for (int64_t i = 0; i < piece.cols; ++i) ASSERT_EQ(piece.data<int32_t>()[i], piece.cols);
    const auto count = static_cast<int32_t>(1 + random.with(1).bits(turn) % 2000);
    piece = Tensor::over(arena.take(4 * count), DType::kI32, 1, count);
    std::fill_n(piece.data<int32_t>(), count, count);
  }
  live.clear();
  const Memory whole = arena.take(kCapacity);
  EXPECT_TRUE(refuses<Error>([&] { arena.take(1); }, {"planned"}));
}

TEST(Tensor, TransposesAStridedView) {
  const std::vector<float> values = {1, 2, 3, 4, 5, 6};
  const Tensor view = Tensor::borrow(values).reshape(2, 3).slice_cols(1, 2);
  EXPECT_EQ(to_floats(transposed(view, DType::kBF16)), (std::vector<float>{2, 5, 3, 6}));
}

TEST(Parallel, TheEarliestFailureReachesTheCaller) {
  const auto work = [](int64_t begin, int64_t) {
    if (begin >= 30) refuse("piece at {}.", begin);
  };
  EXPECT_TRUE(refuses([&] { parallel_for(100, 10, work); }, {"piece at 30."}));
}

TEST(Files, AnUncommittedWriteLeavesTheOldFile) {
  const TempFolder folder;
  const Path path = folder.write("kept", "old");
  AtomicFile(path).write("new");
  EXPECT_EQ(read_file(path, 3), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
  EXPECT_TRUE(refuses([&] { read_file(path, 2); }, {"kept", "limit"}));
}

TEST(Files, AFullDiskIsNamed) {
  EXPECT_TRUE(refuses<Error>([] { File("/dev/full", O_WRONLY).write("x"); },
                             {"/dev/full", "No space left", "Free some space"}));
}

TEST(Json, BadTextIsRefusedWithItsPlace) {
  EXPECT_TRUE(refuses([] { parse_json("{\n\"a\": }", "a.json"); }, {"a.json", "line 2"}));
  EXPECT_TRUE(refuses([] { parse_json(std::string(100000, '['), "a.json"); }, {"nests deeper"}));
  EXPECT_EQ(parse_json("\xEF\xBB\xBF{\"a\": \"[\\\"\"}", "a.json")["a"], "[\"");
}

TEST(HostMemory, IsTheLeastThatAnyControlGroupHasLeft) {
  const TempFolder root;
  const auto write = [&](const Path& name, std::string_view text) {
    make_folder(root.path() / name.parent_path());
    root.write(name, text);
  };
  write("proc/meminfo", "MemTotal: 64 kB\nMemAvailable:   50 kB\n");
  EXPECT_EQ(available_host_memory(root.path()), 51200);

  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.max", "40000\n");
  write("sys/fs/cgroup/job/memory.current", "30000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 9000\ninactive_file 20000\nactive_file 1000\n");
  EXPECT_EQ(available_host_memory(root.path()), 31000);

  // Under version 1, a container sees its own group at the top, and the host's name for it.
  write("proc/self/cgroup", "5:cpu:/docker/a\n4:memory:/docker/a\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "20000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "5000\n");
  EXPECT_EQ(available_host_memory(root.path()), 15000);
}

template <class T>
void expect_nearest_even(int count, float largest, float least) {
  const auto value = [](int bits) {
    return static_cast<float>(bits_as<T>(static_cast<uint8_t>(bits)));
  };
  EXPECT_EQ(value(1), least);
  EXPECT_EQ(value(count - 1), largest);
  for (int bits = 0; bits + 1 < count; ++bits) {
    const float middle = (value(bits) + value(bits + 1)) / 2;
    EXPECT_EQ(T(-value(bits)).bits, bits + 128);
    EXPECT_EQ(T(std::nextafter(middle, 0.0F)).bits, bits);
    EXPECT_EQ(T(middle).bits, bits + bits % 2);
    EXPECT_EQ(T(std::nextafter(middle, largest)).bits, bits + 1);
  }
  EXPECT_EQ(static_cast<float>(T(1e30F)), largest);
  EXPECT_TRUE(std::isnan(static_cast<float>(T(NAN))));
}

TEST(Numbers, Fp8RoundsToNearestEven) {
  expect_nearest_even<E4M3>(127, 448, 0x1p-9F);
  expect_nearest_even<E5M2>(124, 57344, 0x1p-16F);
}

}  // namespace
}  // namespace weft::test
