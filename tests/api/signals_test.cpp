// A program's signal handlers beside matmuls on the CPU. See core/signals.h.

#include <gtest/gtest.h>
#include <pthread.h>
#include <sys/time.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <vector>

#include "core/parallel.h"
#include "weft/gemm.h"

namespace weft::blas {
namespace {

std::atomic<uintptr_t> stack_begin, stack_end;
std::atomic<int> signals_taken, signals_astray;

void note_this_stack() {
  pthread_attr_t attributes;
  void* first = nullptr;
  size_t size = 0;
  pthread_getattr_np(pthread_self(), &attributes);
  pthread_attr_getstack(&attributes, &first, &size);
  pthread_attr_destroy(&attributes);
  stack_begin = reinterpret_cast<uintptr_t>(first);
  stack_end = stack_begin + size;
}

void count_signal(int /*number*/) {
  const auto frame = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  ++signals_taken;
  if (frame < stack_begin || frame >= stack_end) ++signals_astray;
}

void ring_every(int microseconds) {
  const itimerval timer{{0, microseconds}, {0, microseconds}};
  setitimer(ITIMER_REAL, &timer, nullptr);
}

TEST(Signals, AHandlerRunsOnlyOnTheCallersOwnStack) {
  constexpr int64_t kSide = 256, kSize = kSide * kSide;  // From k = 253, AVX2 kernels use the heap.
  note_this_stack();
  std::signal(SIGALRM, count_signal);
  Device device("cpu");
  const std::vector<float> ones(kSize, 1);
  // One matmul is shared out by oneDNN, and many by weft.
  for (const int64_t count : {1, 2 * thread_count()}) {
    std::vector<float> c(count * kSize);
    signals_taken = 0;
    ring_every(100);
    while (signals_taken < 50) {
      gemm_batch<float, float>(
          device, {.m = kSide, .n = kSide, .k = kSide, .lda = kSide, .ldb = kSide, .ldc = kSide},
          {.a = ones.data(),
           .b = ones.data(),
           .c = c.data(),
           .stride_c = kSize,
           .batch_size = count});
    }
    ring_every(0);
    EXPECT_EQ(signals_astray, 0);
    EXPECT_EQ(std::ranges::count(c, kSide), count * kSize);
  }
}

}  // namespace
}  // namespace weft::blas
