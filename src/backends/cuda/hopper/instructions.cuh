#pragma once

// The instructions of sm_90a that the matmuls use. Shared memory is addressed by 32-bit offsets.

#include <cuda.h>

#include <cstdint>

#include "core/tensor.h"

namespace weft::cuda::hopper {

constexpr int kDepth = 64;  // Of a stage of copies, in pairs of bytes.
constexpr int kSquareBytes = 2 * 64 * kDepth;

extern __shared__ uint8_t room[];

// Swizzled operands start at multiples of 1024, so a launch asks for that much more.
__device__ inline uint32_t start_of_room() {
  return (static_cast<uint32_t>(__cvta_generic_to_shared(room)) + 1023) & ~1023U;
}

// Makes the compiler keep an address, where it would find it again in each loop, which is slow
// while matmuls run. The whole warp must call it.
__device__ inline uint32_t kept_by_warp(uint32_t address) {
  return __shfl_sync(0xffffffffU, address, 0);
}

template <class T>
__device__ uint32_t address_of(const T& shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(&shared));
}

template <class T>
__device__ T& in_room(uint32_t address) {
  return reinterpret_cast<T&>(room[address - __cvta_generic_to_shared(room)]);
}

// After ordinary stores that the matrix units or the copy engine will read.
__device__ inline void publish_stores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline uint32_t rank_in_cluster() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// True in one lane of the warp. What only that lane does may use the warp's uniform registers.
__device__ inline bool is_elected() {
  uint32_t elected;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.b32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected != 0;
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// As __syncthreads(), for `threads` that name the same barrier, from 1 to 15.
__device__ inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

struct Barrier {
  uint32_t address;

  __device__ void init(int count) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count));
  }
  // Until the phase of this parity is over. A new barrier's phase 1 is.
  __device__ void wait(uint32_t parity) const {
    asm volatile(
        "{\n.reg .pred done;\nagain:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  __device__ void arrive_in_block(uint32_t rank) const {
    asm volatile(
        "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(address),
        "r"(rank)
        : "memory");
  }
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
};

// Starts copying the box at (row, col), and counts its bytes at `arrival`.
__device__ inline void copy_box(const CUtensorMap& map, int row, int col, uint32_t to,
                                Barrier arrival) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, "
      "%3}], [%4];" ::"r"(to),
      "l"(&map), "r"(col), "r"(row), "r"(arrival.address)
      : "memory");
}

// The same, of a matrix that is read only once, and so should be the first to leave the L2 cache.
__device__ inline void stream_box(const CUtensorMap& map, int row, int col, uint32_t to,
                                  Barrier arrival) {
  asm volatile(
      "{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], policy;\n}" ::"r"(to),
      "l"(&map), "r"(col), "r"(row), "r"(arrival.address)
      : "memory");
}

// As copy_box, for plain bytes. Both ends and the size are multiples of 16.
__device__ inline void copy_bytes(const void* from, uint32_t to, int bytes, Barrier arrival) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(arrival.address)
      : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// As copy_box, to the same place in both blocks of the cluster.
__device__ inline void copy_box_to_both(const CUtensorMap& map, int row, int col, uint32_t to,
                                        Barrier arrival) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(col), "r"(row), "r"(arrival.address), "h"(uint16_t{3})
      : "memory");
}

// Starts box (+)= what is at `from`, for one of a stack of matrices.
__device__ inline void send_box(uint32_t from, const CUtensorMap& map, int matrix, int row, int col,
                                bool add) {
  if (add) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], "
        "[%4];" ::"l"(&map),
        "r"(col), "r"(row), "r"(matrix), "r"(from)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(
            &map),
        "r"(col), "r"(row), "r"(matrix), "r"(from)
        : "memory");
  }
}

// Until all that this thread has sent has been read.
__device__ inline void await_sending() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Atomic additions whose results nothing waits for.
__device__ inline void add_to(float& to, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(&to), "f"(x));
}
__device__ inline void add_to(float4& to, const float (&x)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&to), "f"(x[0]), "f"(x[1]),
               "f"(x[2]), "f"(x[3]));
}

// An operand in rows of 128 swizzled bytes, 8 rows to a group. Where the depth runs down the rows,
// each further 64 columns lie `box_bytes` on.
__device__ inline uint64_t describe_operand(uint32_t address, uint64_t box_bytes = 16) {
  return (address & 0x3ffff) >> 4 | (box_bytes >> 4) << 16 | uint64_t{1024 >> 4} << 32 |
         uint64_t{1} << 62;
}

#define WEFT_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define WEFT_SIXTEEN(i) WEFT_FOUR(i), WEFT_FOUR(i + 4), WEFT_FOUR(i + 8), WEFT_FOUR(i + 12)
#define WEFT_SIXTY_FOUR(i) \
  WEFT_SIXTEEN(i), WEFT_SIXTEEN(i + 16), WEFT_SIXTEEN(i + 32), WEFT_SIXTEEN(i + 48)
#define WEFT_NINETY_SIX WEFT_SIXTY_FOUR(0), WEFT_SIXTEEN(64), WEFT_SIXTEEN(80)

#define WEFT_NAMES_64                                                                \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"             \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31" \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WEFT_NAMES_96                                                                \
  WEFT_NAMES_64                                                                      \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define WEFT_NAMES_128                                                                           \
  WEFT_NAMES_96                                                                                  \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, " \
  "%127"
// The operands follow the sums, so their numbers depend on the width.
#define WEFT_WGMMA(cols, types, names, a_and_b, add, last, ...)                        \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " add                             \
               ", 0;\n"                                                                \
               "wgmma.mma_async.sync.aligned.m64n" cols types " {" names "}, " a_and_b \
               ", add, 1, 1" last ";\n}"                                               \
               : __VA_ARGS__                                                           \
               : "l"(a), "l"(b), "r"(accumulate), "n"(kDepthDownA ? 1 : 0),            \
                 "n"(kDepthDownB ? 1 : 0))
#define WEFT_WGMMA_OF_TYPE(cols, names, a_and_b, add, depths, ...)                   \
  if constexpr (kA == DType::kBF16) {                                                \
    WEFT_WGMMA(cols, "k16.f32.bf16.bf16", names, a_and_b, add, depths, __VA_ARGS__); \
  } else if constexpr (kA == DType::kE4M3) {                                         \
    WEFT_WGMMA(cols, "k32.f32.e4m3.e4m3", names, a_and_b, add, "", __VA_ARGS__);     \
  } else {                                                                           \
    WEFT_WGMMA(cols, "k32.f32.e5m2.e4m3", names, a_and_b, add, "", __VA_ARGS__);     \
  }

// Starts sums [64, kCols] (+)= a [64, 32 bytes] · b, over a group of four warps. Those sums begin
// at kFirst. If a is in fp8, b is in e4m3, and the depth runs along the rows of both.
template <int kCols, DType kA, bool kDepthDownA, bool kDepthDownB, int kFirst = 0, int kCount>
__device__ inline void multiply_add(float (&sums)[kCount], uint64_t a, uint64_t b, int accumulate) {
  static_assert(kA == DType::kBF16 || !(kDepthDownA || kDepthDownB));
  if constexpr (kCols == 256) {
    WEFT_WGMMA_OF_TYPE("256", WEFT_NAMES_128, "%128, %129", "%130", ", %131, %132",
                       WEFT_SIXTY_FOUR(0), WEFT_SIXTY_FOUR(64))
  } else if constexpr (kCols == 192) {
    WEFT_WGMMA_OF_TYPE("192", WEFT_NAMES_96, "%96, %97", "%98", ", %99, %100", WEFT_NINETY_SIX)
  } else {
    static_assert(kCols == 128);
    WEFT_WGMMA_OF_TYPE("128", WEFT_NAMES_64, "%64, %65", "%66", ", %67, %68",
                       WEFT_SIXTY_FOUR(kFirst))
  }
}

// Starts sums [64, 16 to 128] += a [64, 16] · bᵀ.
__device__ inline void multiply_add(float (&sums)[8], uint64_t a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, 1, 1, 1, 0, 0;"
      : WEFT_FOUR(0), WEFT_FOUR(4)
      : "l"(a), "l"(b));
}
__device__ inline void multiply_add(float (&sums)[16], uint64_t a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17, 1, 1, 1, "
      "0, 0;"
      : WEFT_SIXTEEN(0)
      : "l"(a), "l"(b));
}
__device__ inline void multiply_add(float (&sums)[32], uint64_t a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "
      "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, %32, %33, 1, 1, 1, 0, 0;"
      : WEFT_SIXTEEN(0), WEFT_SIXTEEN(16)
      : "l"(a), "l"(b));
}
__device__ inline void multiply_add(float (&sums)[64], uint64_t a, uint64_t b) {
  multiply_add<128, DType::kBF16, false, false>(sums, a, b, 1);
}

// The compiler may not move a use of the sums past this.
template <int kCount>
__device__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// What start() starts is one batch. `sums` are those that have been written to since the last.
template <class Start, class... AllSums>
__device__ void start_batch(const Start& start, AllSums&... sums) {
  (pin(sums), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  start();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all batches but the last kLater. `sums` may then be read.
template <int kLater = 0, class... AllSums>
__device__ void await_batches(AllSums&... sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  (pin(sums), ...);
}

// Starts sums += a [64, kDepth] · bᵀ.
template <int kCount>
__device__ void start_panel(float (&sums)[kCount], uint64_t a, uint64_t b) {
  start_batch([&] {
#pragma unroll
    for (int k = 0; k < kDepth / 16; ++k) multiply_add(sums, a + 2 * k, b + 2 * k);
  });
}

#undef WEFT_FOUR
#undef WEFT_SIXTEEN
#undef WEFT_SIXTY_FOUR
#undef WEFT_NINETY_SIX
#undef WEFT_NAMES_64
#undef WEFT_NAMES_96
#undef WEFT_NAMES_128
#undef WEFT_WGMMA
#undef WEFT_WGMMA_OF_TYPE

// Four 8 × 8 matrices of a warp's sums. Each lane gives the address of one row of one.
__device__ inline void store_matrices(uint32_t to, uint4 values) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w)
               : "memory");
}

}  // namespace weft::cuda::hopper
