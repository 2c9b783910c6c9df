// Multiplies two matrices by one other in a single call: gemm [DEVICE]

#include <weft/gemm.h>

#include <cstdio>
#include <stdexcept>

int main(int argc, char** argv) try {
  using namespace weft::blas;
  Device device(argc > 1 ? argv[1] : "auto");

  const float a[2][2][3] = {{{1, 2, 3}, {4, 5, 6}}, {{0, 1, 0}, {-1, 0, 1}}};
  const float b[3][2] = {{1, 0}, {0, 1}, {10, 100}};
  float c[2][2][2];
  const auto device_a = device.allocate<float>(12), device_b = device.allocate<float>(6),
             device_c = device.allocate<float>(8);
  device.upload(a, device_a.get(), sizeof a);
  device.upload(b, device_b.get(), sizeof b);

  gemm_batch(device, {.m = 2, .n = 2, .k = 3, .lda = 3, .ldb = 2, .ldc = 2},
             Strided<float, float>{.a = device_a.get(),
                                   .b = device_b.get(),
                                   .c = device_c.get(),
                                   .stride_a = 6,
                                   .stride_b = 0,  // Both products share B.
                                   .stride_c = 4,
                                   .batch_size = 2});

  device.download(device_c.get(), c, sizeof c);
  for (const auto& m : c) std::printf("%g %g; %g %g\n", m[0][0], m[0][1], m[1][0], m[1][1]);
  return 0;
} catch (const std::runtime_error& error) {
  std::fprintf(stderr, "gemm: %s\n", error.what());
  return 1;
}
