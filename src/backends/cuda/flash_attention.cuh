#pragma once

// bf16 attention on tensor cores, for what cuDNN lacks or is slow at: soft caps, wide heads,
// sliding windows and short sequences. These kernels read the packed rows where they lie, and write
// each result once.
//
// A block keeps some tokens of one head in shared memory, and streams the tokens that they meet
// past them, as FlashAttention does. The backward has blocks that own queries and blocks that own
// keys. Each computes the scores for itself, so there are no atomic additions.
//
// A warp's registers hold at most 256 columns of sums. So the gradients of wide keys and values
// have separate blocks, and a head of 512 is cut into two slices. Each slice has its own warps,
// which work as if it were a whole head, except that they add the other slice's scores to theirs.
//
// In generation, prompts take the same forward, which then reads its keys and values from pages.

#include <cfloat>

#include "backends/cuda/attention_layouts.h"
#include "backends/cuda/cache_pages.cuh"
#include "backends/cuda/warp_tiles.cuh"

namespace weft::cuda::flash {

using namespace tiles;

struct Arguments {
  const int32_t* starts;
  int sequences, tokens;
  int heads, kv_heads, dim, value_dim;
  int window;  // Never 0, and at most the length that a sequence can have.
  float scale;
  // A score in base 2 is outer * q · k, or with a cap outer * tanh(inner * q · k).
  float inner, outer;
  Matrix<Bf16> q, k, v, out, sinks;
  Statistics lse;
  size_t shared_memory;  // The most that a block may have.

  // For the backward alone.
  Matrix<Bf16> grad_out = Tensor(), grad_q = Tensor(), grad_k = Tensor(), grad_v = Tensor();
  float* summaries = nullptr;  // [2, heads, tokens]: lse in base 2, and grad_out · out.
  // Of each group of query heads. Each part has its own blocks, and its own head in grad_k and
  // grad_v.
  int parts = 1;

  // For generation alone.
  CachePages<Bf16> cache;
  const int32_t* positions = nullptr;

  // The blocks of `rows` tokens for each head. Sequence s has those from number starts[s] / rows +
  // s on, and its last may be spare.
  __host__ __device__ int tiles(int rows) const { return tokens / rows + sequences; }
  __device__ bool has_cap() const { return inner > 0; }
  __device__ int group() const { return heads / kv_heads; }
  __device__ float& summary(int which, int head, int token) const {
    return summaries[int64_t{which * heads + head} * tokens + token];
  }
};

// The sizes that a kernel is compiled for. Narrower heads are padded with zeros as they are loaded.
//   Units                     does the matmuls, as tiles::Warps does
//   Dim, ValueDim             of one slice of a head
//   Rows                      tokens that a block owns
//   Step, BackwardStep        tokens streamed at a time, past one owned tile and past two
//   Blocks, BackwardBlocks    that should fit in a multiprocessor's registers
template <class TheUnits, int Dim, int ValueDim, int Rows, int Step, int BackwardStep, int Blocks,
          int BackwardBlocks, int Slices = 1>
struct Shape {
  using Units = TheUnits;
  static constexpr int kDim = Dim, kValueDim = ValueDim, kRows = Rows, kSlices = Slices;
  static constexpr int kStep = Step, kBackwardStep = BackwardStep;
  static constexpr int kBlocks = Blocks, kBackwardBlocks = BackwardBlocks;
  static constexpr int kThreads = kRows / kWarpRows * 32;  // Along x. The slices lie along y.
  static constexpr bool kSumsKeysWithValues = kDim + kValueDim <= 320;
};

// The tanh instruction errs by 2^-11, which a cap of 50 would make 2% of a probability.
__device__ inline float fast_tanh(float x) {
  return 1 - __fdividef(2, 1 + power_of_two(2 * kLog2E * x));
}

enum class Owner { kQueries, kKeys };

// A block's tokens: kRows positions of one sequence, from `first` on.
template <class S, Owner kOwner>
struct Share {
  const Arguments& a;
  int head, sequence, start, length, first;

  // Late queries and early keys have the most work, so their blocks come first.
  __device__ Share(const Arguments& arguments, int block) : a(arguments) {
    const int heads = kOwner == Owner::kQueries ? a.heads : a.kv_heads * a.parts;
    const int number =
        kOwner == Owner::kQueries ? a.tiles(S::kRows) - 1 - block / heads : block / heads;
    int begun = 0;
#pragma unroll 4
    for (int s = threadIdx.x % 32; s < a.sequences; s += 32)
      begun += a.starts[s] / S::kRows + s <= number ? 1 : 0;
    sequence = __reduce_add_sync(kAllLanes, begun) - 1;
    head = block % heads;
    start = a.starts[sequence];
    length = a.starts[sequence + 1] - start;
    first = (number - sequence - start / S::kRows) * S::kRows;
  }

  // This slice of a head from `position` on, in a matrix like q or k, or in one like v or out.
  __device__ Region like_keys(const Matrix<Bf16>& all, int position, int of_head) const {
    return rows(all, position, of_head, a.dim, S::kDim);
  }
  __device__ Region like_values(const Matrix<Bf16>& all, int position, int of_head) const {
    return rows(all, position, of_head, a.value_dim, S::kValueDim);
  }
  __device__ Region keys(int position, int kv_head) const {
    return like_keys(a.k, position, kv_head);
  }
  __device__ Region values(int position, int kv_head) const {
    return like_values(a.v, position, kv_head);
  }
  // Of one of this lane's two rows of sums.
  __device__ int position(int half) const { return first + Sums<8>::row(half); }

  // Whether the mask leaves any pair of `count` streamed tokens and the rows that this warp
  // multiplies together with others. Slices never skip, so all warps pass the same barriers.
  __device__ bool meets(int other, int count) const {
    constexpr int kTogether = S::Units::kRowsTogether;
    if (kTogether == S::kRows || S::kSlices > 1) return true;
    const int own = first + __shfl_sync(kAllLanes, threadIdx.x, 0) / (2 * kTogether) * kTogether;
    const int2 range = distances(own, kTogether, other, count);
    return own < length && range.y >= 0 && range.x < a.window;
  }

  // Makes -inf of the scores that the mask hides.
  template <int kCount>
  __device__ void mask(Sums<kCount>& scores, int other) const {
    const int2 range = distances(first + threadIdx.x / 32 * kWarpRows, kWarpRows, other, kCount);
    if (range.x >= 0 && range.y < a.window) return;
    scores.each([&](int half, int col, float& x) {
      // A key after the query wraps round to a large number.
      const unsigned distance = distances(position(half), 1, other + col, 1).x;
      if (distance >= static_cast<unsigned>(a.window)) x = -INFINITY;
    });
  }

 private:
  __device__ Region rows(const Matrix<Bf16>& all, int from, int of_head, int dim, int width) const {
    const int skipped = S::kSlices > 1 ? threadIdx.y * width : 0;
    return {&all(start + from, of_head * dim + skipped), all.stride, length - from, dim - skipped};
  }
  // The least and the greatest of query - key, between two runs of positions.
  static __device__ int2 distances(int own, int owned, int other, int others) {
    if (kOwner == Owner::kQueries) return {own - other - (others - 1), own - other + owned - 1};
    return {other - own - (owned - 1), other - own + others - 1};
  }
};

// The queries of a sequence that has earlier tokens in the cache. Its positions count those too, as
// if they were the rows before its first.
template <class S>
struct PagedShare : Share<S, Owner::kQueries> {
  // Reads as zeros where no query of the sequence looks, since those rows may hold NaN or have no
  // page.
  struct Rows {
    const PagedShare& share;
    int position, kv_head, first_col, cols;

    __device__ bool has(int row, int run) const {
      return position + row >= share.oldest && position + row < share.length && 8 * run < cols;
    }
    __device__ const uint4* at(int row, int run) const {
      const int nearest = min(max(position + row, share.oldest), share.length - 1);
      const int page = __ldg(share.pages + static_cast<unsigned>(nearest) / ops::kPageTokens);
      return reinterpret_cast<uint4*>(share.a.cache.row(page, kv_head, row) + first_col) + run;
    }
  };

  const int32_t* pages;
  int oldest;  // The first key that any query sees.

  __device__ PagedShare(const Arguments& a, int block) : Share<S, Owner::kQueries>(a, block) {
    const int cached = a.positions[this->start];
    this->start -= cached;
    this->length += cached;
    this->first += cached;
    pages = a.cache.pages_of(this->sequence);
    oldest = max(cached + 1 - a.window, 0);
  }

  // `position` is the first of a page.
  __device__ Rows keys(int position, int kv_head) const {
    const int skipped = S::kSlices > 1 ? threadIdx.y * S::kDim : 0;
    return {*this, position, kv_head, skipped, this->a.dim - skipped};
  }
  __device__ Rows values(int position, int kv_head) const {
    const int skipped = S::kSlices > 1 ? threadIdx.y * S::kValueDim : 0;
    return {*this, position, kv_head, this->a.dim + skipped, this->a.value_dim - skipped};
  }
};

// Where the two slices of a head add up their dot products.
template <class S, int kSlices = S::kSlices>
struct Exchange {
  // Where shared memory is scarce, the sums pass through a little at a time.
  static constexpr int kRuns = S::Units::kSharedMemory > 128 * 1024 ? 4 : 1;
  float4 parts[kRuns][2][S::kThreads];

  template <int kCols>
  __device__ void add_other_slice(Sums<kCols>& sums) {
    constexpr int kAtOnce = std::min(kRuns, kCols / 8);
    const auto meet_partner = [] {
      asm volatile("bar.sync %0, 64;" ::"r"(1 + threadIdx.x / 32) : "memory");
    };
#pragma unroll
    for (int first = 0; first < kCols / 8; first += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const auto& x = sums.values[first + i];
        parts[i][threadIdx.y][threadIdx.x] = {x[0], x[1], x[2], x[3]};
      }
      meet_partner();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float4 other = parts[i][1 - threadIdx.y][threadIdx.x];
        auto& x = sums.values[first + i];
        x[0] += other.x, x[1] += other.y, x[2] += other.z, x[3] += other.w;
      }
      meet_partner();
    }
  }
};

template <class S>
struct Exchange<S, 1> {
  template <int kCols>
  __device__ void add_other_slice(Sums<kCols>& /*sums*/) {}
};

// Some tokens' rows of q or k, and of grad_out or v.
template <class S, int kRows, bool kBoth = true>
struct Tokens {
  Tile<kRows, S::kDim> first;
  Tile<kRows, S::kValueDim> second;
};
template <class S, int kRows>
struct Tokens<S, kRows, false> {
  Tile<kRows, S::kDim> first;
};

// A block's shared memory. The second stage comes last, and is left out where it doesn't fit.
template <class S, bool kOwnsBoth>
struct Room : Exchange<S> {
  static constexpr int kStep = kOwnsBoth ? S::kBackwardStep : S::kStep;

  float summaries[2][2][kStep];  // Of each stage's queries.
  alignas(1024) Tokens<S, S::kRows, kOwnsBoth> owned[S::kSlices];
  Tokens<S, kStep> stages[2][S::kSlices];

  static __host__ __device__ bool has_two_stages(size_t shared_memory) {
    return sizeof(Room) <= S::Units::kSharedMemory || sizeof(Room) <= shared_memory;
  }
  static int64_t bytes(size_t shared_memory) {
    return sizeof(Room) - (has_two_stages(shared_memory) ? 0 : sizeof(stages[1]));
  }
  static __device__ Room& of_block() {
    extern __shared__ __align__(1024) uint4 flash_room[];
    return reinterpret_cast<Room&>(flash_room);
  }

  __device__ auto& own() { return owned[S::kSlices > 1 ? threadIdx.y : 0]; }
  __device__ auto& streamed(int stage) { return stages[stage][S::kSlices > 1 ? threadIdx.y : 0]; }

  // Calls load(i, stage) and later use(i, stage, meanwhile) for each i below `count`. `use` must
  // call meanwhile() once, best while the matrix units are busy.
  template <class Load, class Use>
  __device__ void stream(const Arguments& a, int count, const Load& load, const Use& use) {
    constexpr bool kAsynchronous = S::Units::kAsynchronous;
    const int last_stage = has_two_stages(a.shared_memory) ? 1 : 0;
    load(0, 0);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const auto load_next = [&](bool now) {
        if (now && i + 1 < count) load(i + 1, (i + 1) & last_stage);
      };
      S::Units::finish_copies();
      load_next(last_stage == 1 && !kAsynchronous);
      use(i, i & last_stage, [&] { load_next(last_stage == 1 && kAsynchronous); });
      if (last_stage == 1 || i + 1 == count) continue;
      __syncthreads();
      load(i + 1, 0);
    }
    __syncthreads();  // The owned tiles are now free to pass the results out.
  }

  // use(first key's position, keys and values, meanwhile) for all that the warp's queries see.
  template <class Queries, class Use>
  __device__ void stream_keys(const Queries& share, const Use& use) {
    const Arguments& a = share.a;
    const int begin = max(share.first + 1 - a.window, 0) / kStep * kStep;
    const int end = min(share.first + S::kRows, share.length), head = share.head / a.group();
    stream(
        a, (end - begin + kStep - 1) / kStep,
        [&](int i, int stage) {
          load(streamed(stage).first, share.keys(begin + i * kStep, head));
          load(streamed(stage).second, share.values(begin + i * kStep, head));
        },
        [&](int i, int stage, const auto& meanwhile) {
          if (!share.meets(begin + i * kStep, kStep)) return meanwhile();
          use(begin + i * kStep, streamed(stage), meanwhile);
        });
  }

  template <class AnyTile, class From>
  static __device__ void load(AnyTile& tile, const From& from) {
    tile.template start_loading<S::kThreads>(from);
  }
};

template <class S, class Queries>
__global__ void __launch_bounds__(S::kThreads* S::kSlices, S::kBlocks)
    forward_kernel(const __grid_constant__ Arguments a) {
  using Units = typename S::Units;
  take_turn();
  const Queries share(a, blockIdx.x);
  if (share.first >= share.length) return;
  auto& room = Room<S, false>::of_block();
  auto& queries = room.own().first;
  room.load(queries, share.like_keys(a.q, share.first, share.head));

  // The running softmax, in base 2. Each lane totals its own columns, and one has the sink.
  const float sink = a.sinks ? kLog2E * static_cast<float>(a.sinks(0, share.head)) : -FLT_MAX;
  const float of_sink = a.sinks && threadIdx.x % 4 == 0 ? 1 : 0;
  float peaks[2] = {sink, sink}, totals[2] = {of_sink, of_sink};
  Sums<S::kValueDim> out;
  room.stream_keys(share, [&](int key, auto& streamed, const auto& meanwhile) {
    Sums<S::kStep> scores;
    Units::multiply_transposed(meanwhile, Product{scores, queries, streamed.first});
    room.add_other_slice(scores);
    if (a.has_cap()) scores.each([&](int, int, float& x) { x = fast_tanh(a.inner * x); });
    share.mask(scores, key);

    float highest[2] = {-INFINITY, -INFINITY}, fades[2];
    scores.each([&](int half, int, float x) { highest[half] = fmaxf(highest[half], x); });
    for (int half = 0; half < 2; ++half) {
      const float peak = fmaxf(peaks[half], a.outer * across_quad<Larger>(highest[half]));
      fades[half] = power_of_two(peaks[half] - peak);
      totals[half] *= fades[half];
      peaks[half] = peak;
    }
    scores.each([&](int half, int, float& x) {
      x = power_of_two(a.outer * x - peaks[half]);
      totals[half] += x;
    });
    if (__any_sync(kAllLanes, fades[0] != 1 || fades[1] != 1))
      out.each([&](int half, int, float& x) { x *= fades[half]; });
    Units::add_matmul(out, scores, streamed.second);
  });

  float inverses[2];
  for (int half = 0; half < 2; ++half) {
    const float total = across_quad(totals[half]);
    inverses[half] = 1 / total;
    const bool leads = threadIdx.x % 4 == 0 && threadIdx.y == 0;
    if (a.lse.data != nullptr && share.position(half) < share.length && leads)
      a.lse(share.start + share.position(half), share.head) = (peaks[half] + log2f(total)) / kLog2E;
  }
  out.each([&](int half, int, float& x) { x *= inverses[half]; });
  queries.store(out, share.like_values(a.out, share.first, share.head));
}

// Turns q · k into probabilities, and grad_out · v into the gradient of q · k but for the scale.
// summary(which, half, col) gives the query's, as in Arguments.
template <class AnyShare, int kCount, class Summary>
__device__ void differentiate(const AnyShare& share, int other, Sums<kCount>& scores,
                              Sums<kCount>& grads, const Summary& summary) {
  const Arguments& a = share.a;
  grads.each([&](int half, int col, float& grad) { grad -= summary(1, half, col); });
  if (a.has_cap()) {
    scores.each(
        [&](int, int, float& x, float& grad) {
          x = fast_tanh(a.inner * x);
          grad *= 1 - x * x;
        },
        grads);
  }
  share.mask(scores, other);
  scores.each(
      [&](int half, int col, float& x, float& grad) {
        x = power_of_two(a.outer * x - summary(0, half, col));
        grad *= x;
      },
      grads);
}

template <class S>
__device__ void find_query_gradients(const Arguments& a, int block) {
  using Units = typename S::Units;
  const Share<S, Owner::kQueries> share(a, block);
  if (share.first >= share.length) return;
  auto& room = Room<S, true>::of_block();
  auto& queries = room.own().first;
  auto& grad_outs = room.own().second;
  room.load(queries, share.like_keys(a.q, share.first, share.head));
  room.load(grad_outs, share.like_values(a.grad_out, share.first, share.head));
  float summaries[2][2] = {};
  for (int half = 0; half < 2; ++half) {
    if (share.position(half) >= share.length) continue;
    for (int which = 0; which < 2; ++which)
      summaries[which][half] = a.summary(which, share.head, share.start + share.position(half));
  }

  Sums<S::kDim> grad_q;
  room.stream_keys(share, [&](int key, auto& streamed, const auto& meanwhile) {
    Sums<S::kBackwardStep> scores, grads;
    Units::multiply_transposed(meanwhile, Product{scores, queries, streamed.first},
                               Product{grads, grad_outs, streamed.second});
    room.add_other_slice(scores);
    room.add_other_slice(grads);
    differentiate(share, key, scores, grads,
                  [&](int which, int half, int) { return summaries[which][half]; });
    Units::add_matmul(grad_q, grads, streamed.first);
  });
  grad_q.each([&](int, int, float& x) { x *= a.scale; });
  queries.store(grad_q, share.like_keys(a.grad_q, share.first, share.head));
}

// The block's head is one part of a KV head's, and the scores are transposed. Queries past the
// sequence's end are zeros, as are their gradients, so they add nothing.
template <class S, bool kOfKeys, bool kOfValues>
__device__ void find_key_gradients(const Arguments& a, int block) {
  using Units = typename S::Units;
  constexpr int kStep = Room<S, kOfKeys>::kStep;
  static_assert(2 * kStep <= S::kThreads);
  const Share<S, Owner::kKeys> share(a, block);
  if (share.first >= share.length) return;
  auto& room = Room<S, kOfKeys>::of_block();
  auto& keys = room.own().first;
  const int key_head = share.head / a.parts;
  room.load(keys, share.like_keys(a.k, share.first, key_head));
  if constexpr (kOfKeys)
    room.load(room.own().second, share.like_values(a.v, share.first, key_head));

  // Each run of queries comes once for each query head of the part.
  const int queries = min(share.length - share.first, S::kRows - 1 + a.window);
  const int first_head = share.head * a.group() / a.parts;
  const int heads = (share.head + 1) * a.group() / a.parts - first_head;
  const auto load = [&](int i, int stage) {
    const int query = share.first + i / heads * kStep, head = first_head + i % heads;
    room.load(room.streamed(stage).first, share.like_keys(a.q, query, head));
    room.load(room.streamed(stage).second, share.like_values(a.grad_out, query, head));
    const int which = threadIdx.x / kStep, row = threadIdx.x % kStep;
    if (which >= 2 || threadIdx.y > 0) return;
    start_copy<4>(&room.summaries[stage][which][row],
                  &a.summary(which, head, share.start + query + row), query + row < share.length);
  };
  Sums<S::kDim> grad_k;
  Sums<S::kValueDim> grad_v;
  const auto use = [&](int i, int stage, const auto& meanwhile) {
    const int query = share.first + i / heads * kStep;
    if (!share.meets(query, kStep)) return meanwhile();
    auto& streamed = room.streamed(stage);
    Sums<kStep> scores, grads;
    if constexpr (kOfKeys) {
      Units::multiply_transposed(meanwhile, Product{scores, keys, streamed.first},
                                 Product{grads, room.own().second, streamed.second});
      room.add_other_slice(grads);
    } else {
      Units::multiply_transposed(meanwhile, Product{scores, keys, streamed.first});
    }
    room.add_other_slice(scores);
    differentiate(share, query, scores, grads,
                  [&](int which, int, int col) { return room.summaries[stage][which][col]; });
    if constexpr (kOfValues) Units::add_matmul(grad_v, scores, streamed.second);
    if constexpr (kOfKeys) Units::add_matmul(grad_k, grads, streamed.first);
  };
  room.stream(a, (queries + kStep - 1) / kStep * heads, load, use);

  if constexpr (kOfKeys) {
    grad_k.each([&](int, int, float& x) { x *= a.scale; });
    keys.store(grad_k, share.like_keys(a.grad_k, share.first, share.head));
  }
  if constexpr (kOfValues) keys.store(grad_v, share.like_values(a.grad_v, share.first, share.head));
}

// One launch has all the kinds of block, so that the short ones fill in behind the long ones.
template <class S>
__global__ void __launch_bounds__(S::kThreads* S::kSlices, S::kBackwardBlocks)
    backward_kernel(const __grid_constant__ Arguments a) {
  constexpr bool kTogether = S::kSumsKeysWithValues;
  const int block = blockIdx.x, of_keys = a.tiles(S::kRows) * a.kv_heads * a.parts;
  take_turn();
  if (block < of_keys) return find_key_gradients<S, true, kTogether>(a, block);
  if constexpr (!kTogether) {
    if (block < 2 * of_keys) return find_key_gradients<S, false, true>(a, block - of_keys);
  }
  find_query_gradients<S>(a, block - (kTogether ? 1 : 2) * of_keys);
}

// One shape's kernels, and what launching them needs.
struct Kernels {
  int dim, value_dim;  // Of the widest heads.
  int rows;
  dim3 threads;
  void (*forward)(Arguments);
  void (*backward)(Arguments);
  int64_t forward_bytes, backward_bytes;
  int kinds_of_key_block, backward_blocks;

  template <class S>
  static Kernels of(size_t shared_memory) {
    const int64_t owning_one = Room<S, false>::bytes(shared_memory);
    const int64_t owning_both = Room<S, true>::bytes(shared_memory);
    return {
        .dim = S::kSlices * S::kDim,
        .value_dim = S::kSlices * S::kValueDim,
        .rows = S::kRows,
        .threads = dim3(S::kThreads, S::kSlices),
        .forward = forward_kernel<S, Share<S, Owner::kQueries>>,
        .backward = backward_kernel<S>,
        .forward_bytes = owning_one,
        .backward_bytes = S::kSumsKeysWithValues ? owning_both : std::max(owning_one, owning_both),
        .kinds_of_key_block = S::kSumsKeysWithValues ? 1 : 2,
        .backward_blocks = S::kBackwardBlocks};
  }
};

// The same for the forward over pages.
struct PrefillKernel {
  int dim, value_dim;
  int rows;
  dim3 threads;
  void (*forward)(Arguments);
  int64_t forward_bytes;

  template <class S>
  static PrefillKernel of(size_t shared_memory) {
    static_assert(S::kStep % ops::kPageTokens == 0);
    return {.dim = S::kSlices * S::kDim,
            .value_dim = S::kSlices * S::kValueDim,
            .rows = S::kRows,
            .threads = dim3(S::kThreads, S::kSlices),
            .forward = forward_kernel<S, PagedShare<S>>,
            .forward_bytes = Room<S, false>::bytes(shared_memory)};
  }
};

// Those of the first shape that holds the heads.
template <class Kind, class... Shapes>
Kind narrowest(const Arguments& a) {
  const Kind all[] = {Kind::template of<Shapes>(a.shared_memory)...};
  return *std::find_if(all, std::end(all) - 1, [&](const Kind& kernels) {
    return a.dim <= kernels.dim && a.value_dim <= kernels.value_dim;
  });
}

// With Hopper's matmul instructions, from hopper/attention.cu.
template <class Kind>
Kind hopper_kernels(const Arguments& a);

// From hopper/attention_backward.cu. a.summaries is then the room for all that it passes on.
void backward_in_one_pass(Device& device, const Arguments& a, const ops::AttentionBackward& op);

// Of the first `count` sequences, which have one token each. From decode_attention.cu.
void decode(Device& device, const Arguments& a, int count);

}  // namespace weft::cuda::flash
