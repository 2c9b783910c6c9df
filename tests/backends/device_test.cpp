// What a device promises apart from its operations' results.

#include <dlfcn.h>

#include <thread>

#include "backends/hardware.h"
#include "support/testing.h"

namespace weft::test {
namespace {

std::vector<float> filled_with(Backend& backend, float value) {
  const Tensor tensor = backend.allocate(DType::kF32, 1, 3);
  backend.run(ops::Fill{tensor, value});
  return to_floats(backend.to_host(tensor));
}

class Transfers : public testing::TestWithParam<std::string> {};

TEST_P(Transfers, AnOddNumberOfBytesArrivesWhole) {
  if (const std::string why = absence_of(GetParam()); !why.empty()) GTEST_SKIP() << why;
  const auto backend = open_device(GetParam());
  const std::string sent = "seven b";
  std::string received(sent.size(), '?');
  backend->download(backend->to_device(Tensor::borrow(sent.data(), DType::kE4M3, 1, 7)),
                    Tensor::borrow(received.data(), DType::kE4M3, 1, 7));
  EXPECT_EQ(received, sent);
}

INSTANTIATE_TEST_SUITE_P(, Transfers, testing::Values("cpu", "cuda", "sycl"),
                         [](const auto& test) { return test.param; });

// To CUDA, another context on the same GPU is as foreign as another GPU.
TEST(CurrentDevice, MayBeChangedByOtherCode) {
  if (const std::string why = absence_of("cuda"); !why.empty()) GTEST_SKIP() << why;
  const auto backend = open_device("cuda:0");
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto create =
      reinterpret_cast<int (*)(void**, unsigned, int)>(dlsym(driver, "cuCtxCreate_v2"));
  const auto destroy = reinterpret_cast<int (*)(void*)>(dlsym(driver, "cuCtxDestroy_v2"));
  void* other = nullptr;
  ASSERT_EQ(create(&other, 0, 0), 0);
  const Tensor tensor = backend->allocate(DType::kF32, 1, 3);
  ASSERT_EQ(destroy(other), 0);  // This frees whatever was allocated in it.
  backend->run(ops::Fill{tensor, 2});
  EXPECT_EQ(to_floats(backend->to_host(tensor)), std::vector<float>(3, 2));
}

TEST(CurrentDevice, TwoGpusWorkFromAnyThread) {
  if (!absence_of("cuda").empty() || count_devices("cuda") < 2)
    GTEST_SKIP() << "there are not two GPUs";
  const auto first = open_device("cuda:0"), second = open_device("cuda:1");
  EXPECT_EQ(filled_with(*first, 1), std::vector<float>(3, 1));
  std::thread([&] { EXPECT_EQ(filled_with(*second, 2), std::vector<float>(3, 2)); }).join();
}

TEST(Graphs, AreCapturedAgainWhenTheWorkspaceHasMoved) {
  if (const std::string why = absence_of("cuda"); !why.empty()) GTEST_SKIP() << why;
  const auto backend = open_device("cuda");
  const Tensor square = backend->zeros(DType::kF32, 8, 8);
  int recordings = 0;
  const auto fill = backend->repeatable([&] {
    ++recordings;
    backend->run(ops::Fill{square, 2});
  });
  for (int i = 0; i < 3; ++i) fill();
  EXPECT_EQ(recordings, 2);
  // cuBLASLt is the first to ask for workspace.
  backend->run(ops::Matmul{.a = square, .b = square, .out = backend->zeros(DType::kF32, 8, 8)});
  for (int i = 0; i < 3; ++i) fill();
  EXPECT_EQ(recordings, 3);
}

TEST(Graphs, AFailedCaptureLeavesTheDeviceUsable) {
  if (const std::string why = absence_of("cuda"); !why.empty()) GTEST_SKIP() << why;
  const auto backend = open_device("cuda");
  const Tensor tensor = backend->allocate(DType::kF32, 1, 3);
  float calls = 0;
  const auto fill = backend->repeatable([&] {
    backend->run(ops::Fill{tensor, ++calls});
    if (calls == 2) throw std::range_error("while capturing");
  });
  fill();
  EXPECT_THROW(fill(), std::range_error);
  EXPECT_EQ(filled_with(*backend, 5), std::vector<float>(3, 5));
  fill();
  EXPECT_EQ(to_floats(backend->to_host(tensor)), std::vector<float>(3, 3));
}

TEST(Sycl, LevelZeroIsToldToAllowBlocksOverFourGigabytes) {
  if (const std::string why = absence_of("sycl"); !why.empty()) GTEST_SKIP() << why;
  const auto backend = open_device("sycl");
  EXPECT_STREQ(std::getenv("UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS"), "1");
}

}  // namespace
}  // namespace weft::test
