// Attention's backward in one pass, with five matmuls where flash_attention.cuh has seven.
//
// A block owns 128 keys, and streams the queries that see them past, 64 at a time. The gradients of
// its keys and values stay in its registers. Its share of the queries' gradient is added atomically
// to sums in fp32, which a kernel before has cleared and a kernel after rounds.
//
// Early keys have the most work, so a block takes an early tile of them and then a late one. The
// first goes down from the last query and the second up to it. So the blocks of a sequence meet the
// same queries at the same time, while those are in the cache.

#include "backends/cuda/flash_attention.cuh"
#include "backends/cuda/hopper/tensor_map.cuh"
#include "backends/cuda/hopper/warp_groups.cuh"

namespace weft::cuda::flash {
namespace {

using hopper::Barrier;

constexpr int kKeys = kOnePassKeys, kQueries = kOnePassQueries;

// Four warps have room for the sums of 64 keys at heads of 128, and of 128 keys at heads of 64. The
// latter take their keys in two turns, and two such blocks share a multiprocessor.
template <int Dim>
struct Sizes {
  static constexpr int kDim = Dim, kGroups = Dim / 64, kTurns = 2 / kGroups;
  static constexpr int kThreads = 128 * kGroups, kBlocks = kTurns;
  static constexpr int kTogether = kKeys / kTurns;  // The keys of one turn.
  static constexpr int kStages = kBlocks == 2 ? 2 : 3;

  template <int kRows, Owner kOwner>
  using ShareOf = Share<Shape<void, Dim, Dim, kRows, 0, 0, 0, 0>, kOwner>;
};

// What the kernels pass on for kQueries queries of one head.
template <int kDim>
struct QueryTile {
  struct Summaries {
    float lse[kQueries];    // In base 2. It is infinite past the sequence's end.
    float along[kQueries];  // grad_out · out
  } summaries;
  float4 sums[kDim / 64][8][128];  // Each panel of the gradient, as it lies in a group's registers.
};

template <int kDim>
struct OnePass {
  Arguments a;
  CUtensorMap q, k, v, grad_out;
  QueryTile<kDim>* tiles;  // [heads, a.tiles(kQueries)]

  template <class AnyShare>
  __device__ QueryTile<kDim>& tile(const AnyShare& share, int head, int query) const {
    return tiles[int64_t{head} * a.tiles(kQueries) + share.start / kQueries + share.sequence +
                 query / kQueries];
  }
};

template <class S>
struct OnePassRoom {
  static constexpr int kDim = S::kDim;
  struct Stage {
    Tile<kQueries, kDim> q, grad_out;
  };

  Tile<S::kTogether, kDim> keys[S::kTurns], values[S::kTurns];
  Stage stages[S::kStages];
  // The scores' gradients, transposed. A step writes one while the last step's may still be read.
  Tile<S::kTogether, kQueries> grads[2][S::kTurns];
};

template <class S>
__global__ void __launch_bounds__(128) clearing_kernel(const __grid_constant__ OnePass<S::kDim> p) {
  constexpr int kLanes = S::kDim / 8;  // For a row.
  take_turn();
  const typename S::template ShareOf<kQueries, Owner::kQueries> share(p.a, blockIdx.x);
  if (share.first >= share.length) return;
  auto& tile = p.tile(share, share.head, share.first);
  const Region out = share.like_values(p.a.out, share.first, share.head);
  const Region grad_out = share.like_values(p.a.grad_out, share.first, share.head);
  Packed<Bf16, 8> loaded[kLanes / 2][2];
#pragma unroll
  for (int i = 0; i < kLanes / 2; ++i) {
    const int row = min((128 * i + threadIdx.x) / kLanes, out.rows - 1), run = threadIdx.x % kLanes;
    reinterpret_cast<uint4&>(loaded[i][0]) = *out.at(row, run);
    reinterpret_cast<uint4&>(loaded[i][1]) = *grad_out.at(row, run);
  }
  if (const int row = threadIdx.x; row < kQueries) {
    tile.summaries.lse[row] =
        row < out.rows ? kLog2E * p.a.lse(share.start + share.first + row, share.head) : INFINITY;
  }
#pragma unroll
  for (int i = 0; i < kLanes; ++i) tile.sums[i / 8][i % 8][threadIdx.x] = {};
#pragma unroll
  for (int i = 0; i < kLanes / 2; ++i) {
    float sum = (unpack(loaded[i][0]) * unpack(loaded[i][1])).sum();
#pragma unroll
    for (int apart = kLanes / 2; apart > 0; apart /= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, apart);
    if (threadIdx.x % kLanes == 0) tile.summaries.along[(128 * i + threadIdx.x) / kLanes] = sum;
  }
}

template <class S>
__global__ void __launch_bounds__(128) rounding_kernel(const __grid_constant__ OnePass<S::kDim> p) {
  __shared__ Tile<kQueries, S::kDim> room;
  take_turn();
  const typename S::template ShareOf<kQueries, Owner::kQueries> share(p.a, blockIdx.x);
  if (share.first >= share.length) return;
  const auto& tile = p.tile(share, share.head, share.first);
  Sums<S::kDim> grad_q;
#pragma unroll
  for (int i = 0; i < S::kDim / 8; ++i)
    reinterpret_cast<float4&>(grad_q.values[i]) = tile.sums[i / 8][i % 8][threadIdx.x];
  grad_q.each([&](int, int, float& x) { x *= p.a.scale; });
  room.store(grad_q, share.like_keys(p.a.grad_q, share.first, share.head));
}

// The order in which a block meets the queries. Each tile of them comes once for each of its heads.
struct Route {
  int early, late;  // The first keys of its two tiles. They are equal if it has only one.
  int last_query, first_head, heads;

  __device__ int steps_from(int key) const { return ((last_query - key) / kQueries + 1) * heads; }

  struct Place {
    int query, head, direction;
  };
  __device__ Place start() const { return {last_query, first_head, -kQueries}; }
  __device__ Place after(Place at) const {
    if (at.head + 1 < first_head + heads) return {at.query, at.head + 1, at.direction};
    if (at.query + at.direction < early) return {late, first_head, kQueries};
    return {at.query + at.direction, first_head, at.direction};
  }
};

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kBlocks)
    one_pass_kernel(const __grid_constant__ OnePass<S::kDim> p) {
  constexpr int kDim = S::kDim, kTurns = S::kTurns, kStages = S::kStages;
  using Summaries = typename QueryTile<kDim>::Summaries;
  extern __shared__ __align__(1024) uint4 one_pass_room[];
  auto& room = reinterpret_cast<OnePassRoom<S>&>(one_pass_room);
  const Arguments& a = p.a;
  take_turn();
  const typename S::template ShareOf<2 * kKeys, Owner::kKeys> share(a, blockIdx.x);
  if (share.first >= share.length) return;

  const uint32_t base = hopper::kept_by_warp(hopper::address_of(room));
  const auto address = [&](const auto& part) -> uint32_t {
    return base + (reinterpret_cast<const char*>(&part) - reinterpret_cast<const char*>(&room));
  };
  // They follow the tiles, whose alignment would otherwise pad them.
  auto* summaries = reinterpret_cast<Summaries*>(&room + 1);
  const auto filled = [&](int stage) { return Barrier{address(summaries[kStages]) + 8 * stage}; };
  const Barrier keys_filled = filled(kStages);
  const int first_head = share.head * a.group() / a.parts;
  const Route route{share.first / 2, (share.length - 1) / kKeys * kKeys - share.first / 2,
                    (share.length - 1) / kQueries * kQueries, first_head,
                    (share.head + 1) * a.group() / a.parts - first_head};
  const int all_steps =
      route.steps_from(route.early) + (route.late > route.early ? route.steps_from(route.late) : 0);

  // By one thread.
  const auto fetch_keys = [&](int key) {
    keys_filled.arrive_expecting(sizeof room.keys + sizeof room.values);
    for (int panel = 0; panel < kDim / 64; ++panel) {
      const int row = share.start + key, col = share.head / a.parts * kDim + 64 * panel;
      hopper::copy_box(p.k, row, col, address(room.keys[0].runs[panel]), keys_filled);
      hopper::copy_box(p.v, row, col, address(room.values[0].runs[panel]), keys_filled);
    }
  };
  const auto fetch_queries = [&](int step, Route::Place fetched) {
    const int stage = step % kStages;
    auto& to = room.stages[stage];
    filled(stage).arrive_expecting(sizeof to + sizeof(Summaries));
    for (int panel = 0; panel < kDim / 64; ++panel) {
      const int row = share.start + fetched.query, col = fetched.head * kDim + 64 * panel;
      hopper::copy_box(p.q, row, col, address(to.q.runs[panel]), filled(stage));
      hopper::copy_box(p.grad_out, row, col, address(to.grad_out.runs[panel]), filled(stage));
    }
    hopper::copy_bytes(&p.tile(share, fetched.head, fetched.query), address(summaries[stage]),
                       sizeof(Summaries), filled(stage));
  };
  if (threadIdx.x == 0) {
    for (int i = 0; i <= kStages; ++i) filled(i).init(1);
    hopper::publish_barriers();
    fetch_keys(route.early);
    fetch_queries(0, route.start());
  }
  __syncthreads();

  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int group = S::kGroups > 1 ? warp / 4 : 0;
  const auto operand = [&](const auto& tile) { return hopper::describe_operand(address(tile)); };
  Route::Place at = route.start();
  filled(0).wait(0);
  for (int step = 0; step < all_steps;) {
    const int key = step == 0 ? route.early : route.late;
    keys_filled.wait(step == 0 ? 0 : 1);
    Sums<kDim> grad_k[kTurns], grad_v[kTurns];
    const auto pin_all = [&] {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) pin(grad_k[turn]), pin(grad_v[turn]);
    };
    pin_all();

#pragma unroll 1
    for (const int end = step + route.steps_from(key); step < end; ++step, at = route.after(at)) {
      const int stage = step % kStages;
      auto& [queries, grad_outs] = room.stages[stage];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        // Both are [keys, queries]. Each matmul runs while the result of the one before is used.
        Sums<kQueries> scores, grads;
        const auto start = [&](auto& sums, auto& own, auto& streamed) {
          start_batch([&] {
            start_product(Product{sums, own, streamed}, operand(own.runs[0][64 * group]),
                          operand(streamed));
          });
        };
        start(scores, room.keys[turn], queries);
        start(grads, room.values[turn], grad_outs);
        if (turn == 0 && step + 1 < all_steps && warp == 0 && hopper::is_elected())
          fetch_queries(step + 1, route.after(at));

        await_batches<1>(scores);
        scores.each([&](int, int col, float& x) {
          x = power_of_two(a.outer * x - summaries[stage].lse[col]);
        });
        if (const int ahead = key + turn * S::kTogether - at.query; ahead > -S::kTogether) {
          scores.each(
              [&](int half, int col, float& x) { x = ahead + scores.row(half) > col ? 0 : x; });
        }
        const InRegisters probabilities(scores);
        start_batch([&] { start_matmul(grad_v[turn], probabilities, operand(grad_outs)); });

        await_batches<1>(grads);
        grads.each([&](int, int col, float& grad,
                       float x) { grad = x * (grad - summaries[stage].along[col]); },
                   scores);
        const InRegisters rounded(grads);
        const int row = threadIdx.x / 32 * kWarpRows + lane % 16;
#pragma unroll
        for (int k = 0; k < kQueries / 16; ++k) {
          hopper::store_matrices(address(room.grads[step % 2][turn].at(row, 2 * k + lane / 16)),
                                 rounded.runs[k]);
        }
        const auto start_grad_k = [&] {
          start_batch([&] { start_matmul(grad_k[turn], rounded, operand(queries)); });
        };
        if (turn < kTurns - 1) {
          start_grad_k();
          continue;
        }

        // Each group of four warps takes one panel of the queries' gradient, over all the keys.
        Sums<64> grad_q;
        hopper::publish_stores();
        __syncthreads();
        start_batch([&] {
#pragma unroll
          for (int k = 0; k < kKeys; k += 16) {
            start_square<true>(grad_q.values, operand(room.grads[step % 2]) + 8 * k,
                               operand(room.keys[0].runs[group]) + 8 * k, k > 0);
          }
        });
        start_grad_k();
        auto& sums = p.tile(share, at.head, at.query).sums[group];
        await_batches<1>(grad_q);
#pragma unroll
        for (int i = 0; i < 8; ++i) hopper::add_to(sums[i][threadIdx.x % 128], grad_q.values[i]);
      }
      if (step + 1 < all_steps) filled((step + 1) % kStages).wait((step + 1) / kStages % 2);
      await_batches();
      pin_all();
      if (kStages == 2) __syncthreads();  // Of three, one was free at the last barrier.
    }

    __syncthreads();
    if (threadIdx.x == 0 && step < all_steps) fetch_keys(route.late);
    // A warp's own rows of the scores' gradients pass the results out.
    auto& passage = reinterpret_cast<Tile<S::kTogether, kDim>&>(room.grads);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int first = key + turn * S::kTogether;
      grad_k[turn].each([&](int, int, float& x) { x *= a.scale; });
      passage.store(grad_k[turn], share.like_keys(a.grad_k, first, share.head));
      passage.store(grad_v[turn], share.like_values(a.grad_v, first, share.head));
    }
    __syncwarp();
  }
}

template <class S>
void launch_one_pass(Device& device, const Arguments& a, const ops::AttentionBackward& op) {
  using Kept = QueryTile<S::kDim>;
  static_assert(sizeof(Kept) == one_pass_tile_bytes(S::kDim));
  using hopper::map_of;
  const OnePass<S::kDim> p{a,
                           map_of(op.q, kQueries),
                           map_of(op.k, kKeys),
                           map_of(op.v, kKeys),
                           map_of(op.grad_out, kQueries),
                           reinterpret_cast<Kept*>(a.summaries)};
  constexpr int kBytes =
      sizeof(OnePassRoom<S>) + S::kStages * sizeof(typename Kept::Summaries) + 8 * (S::kStages + 1);
  const Grid by_queries{dim3(a.tiles(kQueries) * a.heads), 128};
  launch_dependent(device, clearing_kernel<S>, by_queries, p);
  allow_shared(device, one_pass_kernel<S>, kBytes);
  launch_dependent(device, one_pass_kernel<S>,
                   {dim3(a.tiles(2 * kKeys) * a.kv_heads * a.parts), S::kThreads, kBytes}, p);
  launch_dependent(device, rounding_kernel<S>, by_queries, p);
}

}  // namespace

void backward_in_one_pass(Device& device, const Arguments& a, const ops::AttentionBackward& op) {
  (a.dim == 64 ? launch_one_pass<Sizes<64>> : launch_one_pass<Sizes<128>>)(device, a, op);
}

}  // namespace weft::cuda::flash
