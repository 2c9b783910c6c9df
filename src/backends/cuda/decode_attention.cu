// bf16 attention for sequences of one new token. It is one launch, which also stores the new keys
// and values. A large batch takes as long as reading its cache. A small one takes as long as one
// warp's chain of instructions, so the sizes that addresses depend on are constants where they can.
//
// A block takes one KV head of a sequence, with the query heads that share it. Its warps take turns
// at the pages, which they load straight into the registers that the tensor cores read. Keys and
// values are the left operands, so as few as 8 query heads fill an instruction.
//
// A long sequence is split among several blocks, and the last of them to finish joins their sums.
// The blocks work out the splits from the positions, so a graph can replay the launch.

#include "backends/cuda/dependent_launch.cuh"
#include "backends/cuda/flash_attention.cuh"
#include "backends/cuda/lanes.cuh"

namespace weft::cuda::flash {
namespace {

using ops::kPageTokens;

constexpr int kMostSplits = 64;  // Of a sequence. So many blocks fill the memory's bandwidth.

// For heads of up to Dim, with 8 query heads in each of Tiles. A multiprocessor should have
// registers for Warps warps.
template <int Dim, int Tiles, int Warps>
struct DecodeShape {
  static constexpr int kDim = Dim, kTiles = Tiles, kHeads = 8 * Tiles, kWarps = Warps;
  // A warp starts loading this many columns of a page's keys at once, and of its values with them.
  static constexpr int kKeyCols = std::min(Dim, 256),
                       kValueCols = Dim > 256 ? 0 : std::min(Dim, 128);
};

// One head's result over some of the keys, before the division by `total`.
template <int kDim>
struct alignas(16) Partial {
  float4 sums[kDim / 4];
  float2 softmax;  // The peak, in base 2, and the total.
};

// Four columns of a Partial.
struct Columns {
  float4 sums = {};
  float peak = -FLT_MAX, total = 0;

  // Eight at a time, so that their loads overlap.
  template <int kDim>
  __device__ void add(const Partial<kDim>* others, int count, int index) {
    constexpr int kAtOnce = 8;
#pragma unroll 1
    for (; count > 0; count -= kAtOnce, others += kAtOnce) {
      Columns own[kAtOnce];
      float higher = peak;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (i < count) own[i] = {others[i].sums[index], others[i].softmax.x, others[i].softmax.y};
      }
#pragma unroll
      for (const Columns& other : own) higher = fmaxf(higher, other.peak);
      Columns all{.peak = higher};
      all.add_lower(*this);
#pragma unroll
      for (const Columns& other : own) all.add_lower(other);
      *this = all;
    }
  }
  template <int kDim>
  __device__ void store(Partial<kDim>& to, int index) const {
    to.sums[index] = sums;
    if (index == 0) to.softmax = {peak, total};
  }

 private:
  __device__ void add_lower(const Columns& other) {
    const float weight = power_of_two(other.peak - peak);
    sums.x += weight * other.sums.x, sums.y += weight * other.sums.y;
    sums.z += weight * other.sums.z, sums.w += weight * other.sums.w;
    total += weight * other.total;
  }
};

// The grid has each part of each KV head's group along x, and the sequences' splits along y. A
// block has its warps along y.
struct Decoding {
  Arguments a;
  int sequences, warps;
  int enough_splits;     // Of all the sequences together, to fill the GPU.
  int most_splits;       // Of one.
  int prefetched_pages;  // By each warp, while it waits for the earlier kernels.
  void* partials;        // [heads, splits]
  unsigned* arrivals;

  __device__ int first_key(int sequence) const {
    return max(a.positions[sequence] + 1 - a.window, 0);
  }
  // The new key and value count as one more page. They are read from k and v, so that nothing waits
  // for them to be stored.
  __device__ int pages(int sequence) const {
    return a.positions[sequence] / kPageTokens - first_key(sequence) / kPageTokens + 2;
  }
  // Into pieces of about `share` pages, and of no fewer than the warps take at once. Joining them
  // costs more than a second turn of the warps.
  __host__ __device__ int splits(int pages, int share) const {
    if (pages <= 2 * warps) return 1;
    const int most = min((pages + warps - 1) / warps, most_splits);
    return max(min((pages + share / 2) / share, most), 1);
  }
};

// A block's work: split `index` of a sequence's `count`. A spare block has a count of 0.
struct Split {
  int sequence, index, count;
};

// The whole warp calls this, and each lane counts a run of the sequences.
__device__ Split find_split(const Decoding& d, int number) {
  const Lanes<32> warp;
  const int each = (d.sequences + 31) / 32;
  const int begin = warp.lane() * each, end = min(begin + each, d.sequences);
  int pages = 0, splits = 0;
  for (int s = begin; s < end; ++s) pages += d.pages(s);
  const int share = (__reduce_add_sync(kAllLanes, pages) - 1) / d.enough_splits + 1;
#pragma unroll 1
  for (int s = begin; s < end; ++s) splits += d.splits(d.pages(s), share);

  const int before = warp.total_before(splits);
  const int owner = __ffs(__ballot_sync(kAllLanes, number < before + splits)) - 1;
  if (owner < 0) return {};
  Split split = {owner * each, number - __shfl_sync(kAllLanes, before, owner)};
#pragma unroll 1
  for (;; ++split.sequence) {
    split.count = d.splits(d.pages(split.sequence), share);
    if (split.index < split.count) return split;
    split.index -= split.count;
  }
}

// One head's rows in a page. Only those in [first, end) are read, since the others may hold NaN.
struct PageRows {
  const Bf16 *keys, *values;
  int first, end;

  __device__ bool has(int row) const { return row >= first && row < end; }
};

// A lane's place in a row, from which it loads runs of 8 values. Past the row's end they are zeros.
struct RowReader {
  const Bf16* data;
  int cols;

  __device__ uint4 load(int col) const {
    return col < cols ? *reinterpret_cast<const uint4*>(data + col) : uint4{};
  }
  __device__ uint4 load_once(int col) const {
    return col < cols ? __ldcs(reinterpret_cast<const uint4*>(data + col)) : uint4{};
  }
};

// Of a warp's 8 × 8 matrix, in which each lane has two neighbours of a row.
__device__ uint32_t transposed_pair(float first, float second) {
  const __nv_bfloat162 both = __floats2bfloat162_rn(first, second);
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
               : "=r"(result)
               : "r"(reinterpret_cast<const uint32_t&>(both)));
  return result;
}

// Joins a value over the eight lanes that share a column of a matmul's result.
template <class Join>
__device__ float down_column(float value) {
#pragma unroll
  for (int apart = 4; apart < 32; apart *= 2)
    value = Join()(value, __shfl_xor_sync(kAllLanes, value, apart));
  return value;
}

// One warp's running softmax, in base 2, and its sums of values. In the result of a matmul, a lane
// has the rows row() and row() + 8, for the query heads 2 * quad() and the next.
//
// A dot product may take its columns in any order, and the sums may lie in any rows, so each lane
// loads 8 neighbouring values at a time.
template <class S>
class WarpAttention {
 public:
  __device__ WarpAttention(const Arguments& arguments, const Bf16* queries, int heads)
      : a_(arguments), heads_(heads) {
#pragma unroll
    for (int tile = 0; tile < S::kTiles; ++tile) {
      const int head = min(8 * tile + row(), heads - 1);
      queries_[tile] = {queries + (head * a_.dim + 8 * quad()), a_.dim - 8 * quad()};
      peaks_[tile][0] = peaks_[tile][1] = -FLT_MAX;
    }
  }

  __device__ void add(const PageRows& page) {
    const auto reader = [&](const Bf16* rows, int own, int col, int dim) -> RowReader {
      return {rows + (own * a_.cache.width + col), page.has(own) ? dim - col : 0};
    };
    RowReader keys[2], values[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) keys[i] = reader(page.keys, row() + 8 * i, 8 * quad(), a_.dim);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[i] = reader(page.values, 2 * quad() + i % 2 + i / 2 * 8, 8 * row(), a_.value_dim);

    Panel panels[S::kDim / 64];
    const auto load_panels = [&](int begin, int end) {
#pragma unroll
      for (int i = 4 * begin; i < 4 * end; ++i)
        panels[i / 4][i % 4] = values[i % 4].load_once(i / 4 * 64);
    };
    float scores[S::kTiles][4] = {};
    add_scores(scores, keys, [&] { load_panels(0, S::kValueCols / 64); });
    constexpr int kLoaded = std::min(S::kDim / 64, 4);
    load_panels(S::kValueCols / 64, kLoaded);
    uint2 weights[S::kTiles];
#pragma unroll
    for (int tile = 0; tile < S::kTiles; ++tile) weights[tile] = weigh(scores[tile], tile, page);
#pragma unroll
    for (int i = 0; i < S::kDim / 64; ++i) {
      add_panel(i, panels[i], weights);
      if (i + kLoaded < S::kDim / 64) load_panels(i + kLoaded, i + kLoaded + 1);
    }
  }

  // Head h goes to partials[h * apart].
  __device__ void store(Partial<S::kDim>* partials, int apart) {
#pragma unroll
    for (auto& pair : totals_)
      pair[0] = down_column<Plus>(pair[0]), pair[1] = down_column<Plus>(pair[1]);
#pragma unroll
    for (int i = 0; i < 2 * S::kTiles; ++i) {
      const int tile = i / 2, own = i % 2, head = 8 * tile + 2 * quad() + own;
      if (head >= heads_) continue;
      Partial<S::kDim>& to = partials[head * apart];
      if (row() == 0) to.softmax = {peaks_[tile][own], totals_[tile][own]};
#pragma unroll
      for (int j = 0; j < S::kDim / 16; j += 2) {
        const auto &x = sums_[tile][j], &y = sums_[tile][j + 1];
        to.sums[j / 4 * 16 + 2 * row() + j % 4 / 2] = {x[own], x[2 + own], y[own], y[2 + own]};
      }
    }
  }

 private:
  using Panel =
      uint4[4];  // This lane's share of 64 columns of a page's values: 8 columns of 4 rows.

  static __device__ int row() { return threadIdx.x / 4; }
  static __device__ int quad() { return threadIdx.x % 4; }

  // scores [16 keys, 8 heads] += keys · queriesᵀ. Calls meanwhile() when the first loads have
  // started. The queries come from the L1 cache each time, which leaves more registers for loads.
  template <class Meanwhile>
  __device__ void add_scores(float (&scores)[S::kTiles][4], const RowReader (&keys)[2],
                             const Meanwhile& meanwhile) const {
    constexpr int kRuns = S::kKeyCols / 32;
#pragma unroll
    for (int first = 0; first < S::kDim; first += S::kKeyCols) {
      uint4 runs[kRuns][2], queries[kRuns][S::kTiles];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        for (int half = 0; half < 2; ++half) runs[i][half] = keys[half].load_once(first + 32 * i);
        for (int tile = 0; tile < S::kTiles; ++tile)
          queries[i][tile] = queries_[tile].load(first + 32 * i);
      }
      if (first == 0) meanwhile();
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        for (int tile = 0; tile < S::kTiles; ++tile) {
          const uint4 upper = runs[i][0], lower = runs[i][1], q = queries[i][tile];
          multiply_add(scores[tile], {upper.x, lower.x, upper.y, lower.y}, {q.x, q.y});
          multiply_add(scores[tile], {upper.z, lower.z, upper.w, lower.w}, {q.z, q.w});
        }
      }
    }
  }

  // Moves the softmax on, and returns the keys' weights as the right operand of multiply_add.
  __device__ uint2 weigh(float (&scores)[4], int tile, const PageRows& page) {
    if (a_.has_cap()) {
      for (float& score : scores) score = fast_tanh(a_.inner * score);
    }
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      float &upper = scores[own], &lower = scores[2 + own];
      upper = page.has(row()) ? a_.outer * upper : -INFINITY;
      lower = page.has(row() + 8) ? a_.outer * lower : -INFINITY;
      const float peak = fmaxf(peaks_[tile][own], down_column<Larger>(fmaxf(upper, lower)));
      const float fade = power_of_two(peaks_[tile][own] - peak);
      upper = power_of_two(upper - peak);
      lower = power_of_two(lower - peak);
      peaks_[tile][own] = peak;
      totals_[tile][own] = totals_[tile][own] * fade + upper + lower;
#pragma unroll
      for (auto& sums : sums_[tile]) sums[own] *= fade, sums[2 + own] *= fade;
    }
    return {transposed_pair(scores[0], scores[1]), transposed_pair(scores[2], scores[3])};
  }

  // sums [64 columns, 8 heads] += valuesᵀ · weights. The operand wants two keys' values of one
  // column in a word, where memory has two columns of one key.
  __device__ void add_panel(int index, const Panel& panel, const uint2 (&weights)[S::kTiles]) {
    constexpr unsigned kEvenColumns = 0x5410, kOddColumns = 0x7632;
    const auto& words = reinterpret_cast<const uint32_t(&)[4][4]>(panel);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint4 values = {__byte_perm(words[0][j], words[1][j], kEvenColumns),
                            __byte_perm(words[0][j], words[1][j], kOddColumns),
                            __byte_perm(words[2][j], words[3][j], kEvenColumns),
                            __byte_perm(words[2][j], words[3][j], kOddColumns)};
#pragma unroll
      for (int tile = 0; tile < S::kTiles; ++tile)
        multiply_add(sums_[tile][4 * index + j], values, weights[tile]);
    }
  }

  const Arguments& a_;
  int heads_;
  RowReader queries_[S::kTiles];
  float peaks_[S::kTiles][2], totals_[S::kTiles][2] = {};  // Each lane totals its own keys.
  float sums_[S::kTiles][S::kDim / 16][4] = {};
};

// Whether this is the last of `count` blocks to get here. If so, it sees what the others wrote.
__device__ bool arrives_last(unsigned* arrivals, unsigned count) {
  __syncthreads();
  unsigned earlier = count;
  if (threadIdx.x == 0 && threadIdx.y == 0) {
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(arrivals), "r"(count - 1)
                 : "memory");
  }
  return __syncthreads_or(earlier == count - 1) != 0;
}

template <class S>
__global__ void __launch_bounds__(32 * S::kWarps, 1)
    decode_kernel(const __grid_constant__ Decoding d) {
  extern __shared__ float4 decode_room[];
  const Arguments& a = d.a;
  let_next_kernel_start();
  const auto [sequence, split, splits] = find_split(d, blockIdx.y);
  if (splits == 0) return;

  const int kv_head = blockIdx.x / a.parts, skipped = blockIdx.x % a.parts * S::kHeads;
  const int first_head = kv_head * a.group() + skipped;
  const int heads = min(a.group() - skipped, S::kHeads);
  const int first = d.first_key(sequence), newest = a.positions[sequence];
  const int last_page = newest / kPageTokens;
  const int begin = first / kPageTokens + d.pages(sequence) * split / splits + threadIdx.y;
  const int end = first / kPageTokens + d.pages(sequence) * (split + 1) / splits;
  const int32_t* pages = a.cache.pages_of(sequence);
  const auto page_at = [&](int index) { return pages[min(index, last_page)]; };
  const Bf16* key = &a.k(sequence, kv_head * a.dim);
  const Bf16* value = &a.v(sequence, kv_head * a.value_dim);
  Bf16* newest_row = a.cache.row(page_at(last_page), kv_head, newest);

  if (const int index = begin + threadIdx.x * d.warps;
      threadIdx.x < d.prefetched_pages && index < end) {
    prefetch_bytes(a.cache.row(page_at(index), kv_head, 0),
                   kPageTokens * a.cache.width * sizeof(Bf16));
  }
  WarpAttention<S> warp(a, &a.q(sequence, first_head * a.dim), heads);
  const Bf16* rows = a.cache.row(page_at(begin), kv_head, 0);
  await_earlier_kernels();

#pragma unroll 1
  for (int index = begin; index < end; index += d.warps) {
    const int next = page_at(index + d.warps), position = index * kPageTokens;
    warp.add(index > last_page ? PageRows{key, value, 0, 1}
                               : PageRows{rows, rows + a.dim, first - position, newest - position});
    rows = a.cache.row(next, kv_head, 0);
  }
  auto* of_warps = reinterpret_cast<Partial<S::kDim>*>(decode_room);  // [heads, warps]
  warp.store(of_warps + threadIdx.y, d.warps);
  __syncthreads();

  // The last threads have the least to join, so they store the new row.
  const unsigned threads = 32 * d.warps, thread = threadIdx.y * 32 + threadIdx.x;
  if (const int col = 8 * (threads - 1 - thread); col < a.cache.width && split + skipped == 0) {
    *reinterpret_cast<uint4*>(newest_row + col) =
        *reinterpret_cast<const uint4*>(col < a.dim ? key + col : value + (col - a.dim));
  }
  const auto each_four_columns = [&](const auto& visit) {
#pragma unroll 1
    for (unsigned i = thread; i < heads * (S::kDim / 4); i += threads)
      visit(i / (S::kDim / 4), i % (S::kDim / 4));
  };
  const int first_split = blockIdx.y - split;
  auto* of_splits =
      static_cast<Partial<S::kDim>*>(d.partials) + (first_head * gridDim.y + first_split);
  if (splits > 1) {
    each_four_columns([&](int head, int index) {
      Columns own;
      own.add(of_warps + head * d.warps, d.warps, index);
      own.store(of_splits[head * gridDim.y + split], index);
    });
    if (!arrives_last(d.arrivals + (first_split * gridDim.x + blockIdx.x), splits)) return;
  }
  each_four_columns([&](int head, int index) {
    Columns all;
    if (a.sinks) all = {{}, kLog2E * static_cast<float>(a.sinks(0, first_head + head)), 1};
    if (splits > 1) {
      all.add(of_splits + head * gridDim.y, splits, index);
    } else {
      all.add(of_warps + head * d.warps, d.warps, index);
    }
    if (4 * index >= a.value_dim) return;
    const float scale = __fdividef(1, all.total);
    const auto [x, y, z, w] = all.sums;
    Bf16& out = a.out(sequence, (first_head + head) * a.value_dim + 4 * index);
    reinterpret_cast<Packed<Bf16, 4>&>(out) =
        pack<Bf16>(Floats<4>{scale * x, scale * y, scale * z, scale * w});
  });
}

template <class S>
void launch_decoding(Device& device, Decoding d) {
  constexpr int64_t kPartialBytes = sizeof(Partial<S::kDim>);
  const int group = d.a.heads / d.a.kv_heads, heads = std::min(group, S::kHeads);
  d.a.parts = ceil_div(group, S::kHeads);
  const int across = d.a.kv_heads * d.a.parts;

  // A small batch is fastest with one large block on each multiprocessor, which finds its pages in
  // the L2 cache. Small blocks are better for many sequences, and for lengths that may differ much.
  const bool is_small = d.sequences * across <= device.multiprocessors() &&
                        (d.sequences == 1 || d.a.window <= 1024) &&
                        8 * heads * kPartialBytes <= device.generation().shared_memory;
  d.warps = is_small ? 8 : 4;
  d.prefetched_pages = is_small ? 4 : 1;
  // Where the blocks can't all run at once, finer splits shorten the wait for the last ones.
  const int at_once = std::max(device.multiprocessors() * (S::kWarps / d.warps) / across, 1);
  d.enough_splits = d.sequences > at_once ? 2 * at_once : at_once;
  // A batch that would need more counters has blocks enough without splits.
  d.most_splits = (d.enough_splits + d.sequences) * across <= Device::kCounters ? kMostSplits : 1;
  const int of_longest = d.splits(ceil_div(d.a.window, kPageTokens) + 2, 1);
  const int splits = std::min(d.enough_splits + d.sequences, d.sequences * of_longest);

  d.partials = device.workspace(of_longest > 1 ? splits * d.a.heads * kPartialBytes : 0);
  d.arrivals = device.counters();
  const Grid grid{dim3(across, splits), dim3(32, d.warps), d.warps * heads * kPartialBytes};
  allow_shared(device, decode_kernel<S>, grid.shared_bytes);
  launch_dependent(device, decode_kernel<S>, grid, d);
}

}  // namespace

void decode(Device& device, const Arguments& a, int count) {
  const Decoding d{.a = a, .sequences = count};
  const int dim = std::max(a.dim, a.value_dim);
  if (dim > 256) return launch_decoding<DecodeShape<512, 1, 8>>(device, d);
  if (dim > 128) return launch_decoding<DecodeShape<256, 1, 8>>(device, d);
  if (a.heads / a.kv_heads > 8) return launch_decoding<DecodeShape<128, 2, 8>>(device, d);
  if (dim > 64) return launch_decoding<DecodeShape<128, 1, 12>>(device, d);
  launch_decoding<DecodeShape<64, 1, 16>>(device, d);
}

}  // namespace weft::cuda::flash
