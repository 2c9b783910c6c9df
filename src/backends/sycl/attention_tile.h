#pragma once

// Attention goes by square tiles of scores in local memory, so the T × T matrix never exists.
//
// A work-group owns `side` tokens of one head, and meets the tokens on the other side of the scores
// a tile at a time. Work-item (part, lane) serves owned token `lane`: it computes that token's
// scores with the tile's tokens [part * kRun, (part + 1) * kRun), and runs of its result's
// elements. Owned rows are stored transposed, so lanes read neighbouring words, and the others'
// rows plainly, so all lanes read the same word.

#include "backends/sycl/launcher.h"
#include "core/error.h"

namespace weft::sycl_backend {

constexpr int kRun = 8;
using Run = std::array<float, kRun>;

// Local memory for `side` rows of a head, each padded to whole runs.
struct HeadRows {
  float* data;
  int64_t dim, width;

  WEFT_SCALAR float& operator[](int64_t index) const { return data[index]; }
};

class Tile {
 public:
  Tile(const sycl::nd_item<3>& item, float* local)
      : side(static_cast<int64_t>(item.get_local_range(2))),
        part(static_cast<int64_t>(item.get_local_id(1))),
        lane(static_cast<int64_t>(item.get_local_id(2))),
        group_(item.get_group()),
        free_(local) {}

  HeadRows take_rows(int64_t dim) {
    const int64_t width = round_up(dim, kRun);
    return {std::exchange(free_, free_ + side * width), dim, width};
  }
  // Local memory for a square of scores.
  float* take_square() { return std::exchange(free_, free_ + side * side); }
  void barrier() const { sycl::group_barrier(group_); }

  // The owned token's row, or zeros if it isn't `present`.
  WEFT_SCALAR void load_own(const HeadRows& own, const View& from, int64_t token, int64_t head,
                            bool present) const {
    each_element(own, [&](int64_t d) {
      own[d * side + lane] = present && d < own.dim ? from(token, head * own.dim + d) : 0;
    });
  }
  WEFT_SCALAR void clear(const HeadRows& own) const {
    each_element(own, [&](int64_t d) { own[d * side + lane] = 0; });
  }
  WEFT_SCALAR void store_own(const HeadRows& own, float scale, const View& to, int64_t token,
                             int64_t head) const {
    each_element(own, [&](int64_t d) {
      if (d < own.dim) to.put(token, head * own.dim + d, scale * own[d * side + lane]);
    });
  }
  // The rows from `first` on, with zeros from `end` on.
  WEFT_SCALAR void load_others(const HeadRows& others, const View& from, int64_t first, int64_t end,
                               int64_t head) const {
    for (int64_t j = part * kRun; j < (part + 1) * kRun; ++j) {
      for (int64_t start = 0; start < others.width; start += side) {
        const int64_t d = start + lane;
        if (d < others.width)
          others[j * others.width + d] =
              first + j < end && d < others.dim ? from(first + j, head * others.dim + d) : 0;
      }
    }
  }

  // The owned row's dot products with this part's run of the others.
  WEFT_SCALAR Run dots(const HeadRows& own, const HeadRows& others) const {
    Run sums{};
    const float* run = others.data + part * kRun * others.width;
    for (int64_t d = 0; d < others.dim; ++d) {
      const float x = own[d * side + lane];
#pragma unroll
      for (int j = 0; j < kRun; ++j) sums[j] = sycl::fma(x, run[j * others.width + d], sums[j]);
    }
    return sums;
  }
  // The owned token's entry for token j of this part's run.
  WEFT_SCALAR float& entry(float* square, int j) const {
    return square[(part * kRun + j) * side + lane];
  }

  // own = keep * own + the others' rows, weighted by the square.
  WEFT_SCALAR void add_weighted(const HeadRows& own, float keep, const float* square,
                                const HeadRows& others) const {
    for (int64_t first = part * kRun; first < own.width; first += side) {
      Run sums;
#pragma unroll
      for (int i = 0; i < kRun; ++i) sums[i] = keep * own[(first + i) * side + lane];
      for (int64_t j = 0; j < side; ++j) {
        const float weight = square[j * side + lane];
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          sums[i] = sycl::fma(weight, others[j * own.width + first + i], sums[i]);
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) own[(first + i) * side + lane] = sums[i];
    }
  }

  const int64_t side, part, lane;

 private:
  // The elements of the owned row that are this work-item's.
  template <class Visit>
  WEFT_SCALAR void each_element(const HeadRows& own, const Visit& visit) const {
    for (int64_t first = part * kRun; first < own.width; first += side) {
      for (int i = 0; i < kRun; ++i) visit(first + i);
    }
  }

  sycl::group<3> group_;
  float* free_;
};

// Where a work-group stands: its tokens are [first, first + side) of the sequence [begin, end).
struct TilePosition {
  int64_t head, begin, end, first;

  WEFT_SCALAR bool sees(int64_t query, int64_t key, int64_t window) const {
    return key <= query && query < end && (window == 0 || query - key < window);
  }
  WEFT_SCALAR int64_t first_key(int64_t window) const {
    return begin + ops::first_visible(first - begin, window);
  }
};

struct TileNeeds {
  int64_t heads;
  int64_t key_rows, value_rows,
      squares;  // The calls of take_rows, with each width, and of take_square.
};

// visit(tile, place) for each tile of each sequence and head, with the largest tiles that fit.
template <class Visit>
void for_each_tile(Device& device, const ops::Heads& heads, const ops::Sequences& sequences,
                   TileNeeds needs, Visit visit) {
  const auto words = [&](int64_t side) {
    return side * (needs.key_rows * round_up(heads.dim, kRun) +
                   needs.value_rows * round_up(heads.v_dim(), kRun) + needs.squares * side);
  };
  int64_t side = 32;
  while (words(side) * 4 > device.limits.local_bytes ||
         side * side / kRun > device.limits.group_size) {
    side /= 2;
    if (side < kRun)
      refuse("heads of {} don't fit in the local memory of {}. Use --device cpu.", heads.dim,
             device.info().name);
  }
  const int32_t* starts = sequences.starts.data<int32_t>();
  const sycl::range<3> local(1, side / kRun, side);
  const sycl::range<3> groups(sequences.count(), needs.heads, ceil_div(sequences.longest(), side));
  device.queue.submit([&](sycl::handler& handler) {
    const sycl::local_accessor<float> memory(words(side), handler);
    handler.parallel_for(sycl::nd_range(groups * local, local), [=](sycl::nd_item<3> item) {
      const int32_t* bounds = starts + item.get_group(0);
      const TilePosition place{static_cast<int64_t>(item.get_group(1)), bounds[0], bounds[1],
                               bounds[0] + static_cast<int64_t>(item.get_group(2)) * side};
      if (place.first < place.end) visit(Tile(item, &memory[0]), place);
    });
  });
}

}  // namespace weft::sycl_backend
