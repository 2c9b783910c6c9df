#pragma once

// How kernels see tensors, and the three ways in which they are spread over a device. No kernel
// uses atomics, so every sum has a fixed order and a run repeats bit for bit.

#include <algorithm>
#include <bit>

#include "backends/sycl/device.h"

namespace weft::portable {

// An fp32 or bf16 tensor, read and written as floats. All work-items take the same side of the
// branch on its type, which is free beside the memory traffic, and halves the kernels to compile.
class View {
 public:
  View(const Tensor& tensor)
      : data_(tensor ? tensor.data() : nullptr),
        stride_(tensor.stride),
        narrow_(tensor.dtype == DType::kBF16) {}

  explicit operator bool() const { return data_ != nullptr; }
  WEFT_SCALAR float operator()(int64_t row, int64_t col) const {
    const int64_t at = row * stride_ + col;
    return narrow_ ? static_cast<BFloat16*>(data_)[at] : static_cast<float*>(data_)[at];
  }
  WEFT_SCALAR void put(int64_t row, int64_t col, float value, bool accumulate = false) const {
    if (accumulate) value += (*this)(row, col);
    if (narrow_) {
      static_cast<BFloat16*>(data_)[row * stride_ + col].bits = BFloat16::bits_of(value);
    } else {
      static_cast<float*>(data_)[row * stride_ + col] = value;
    }
  }

 private:
  void* data_;
  int64_t stride_;
  bool narrow_;
};

inline int32_t* integers(const Tensor& tensor) { return tensor ? tensor.data<int32_t>() : nullptr; }
inline float* floats(const Tensor& tensor) { return tensor ? tensor.data<float>() : nullptr; }

// Integers in the order of the floats, with a place for NaN too.
WEFT_SCALAR uint32_t rank_of(float value) {
  const auto bits = bits_as<uint32_t>(value + 0.0F);  // -0 becomes 0.
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
}

// The largest of these belongs to the largest value, and in a tie to the lowest index.
WEFT_SCALAR uint64_t rank_with_index(float value, int64_t index) {
  return uint64_t{rank_of(value)} << 32 | ~static_cast<uint32_t>(index);
}
WEFT_SCALAR int32_t index_in(uint64_t rank) { return static_cast<int32_t>(~rank); }

inline sycl::range<2> range_of(int64_t rows, int64_t cols) {
  return {static_cast<size_t>(rows), static_cast<size_t>(cols)};
}

// visit(row, col), by one work-item each.
template <class Visit>
void for_each_element(Device& device, int64_t rows, int64_t cols, Visit visit) {
  const int64_t width = std::min<int64_t>(device.limits.group_size, std::bit_ceil<uint64_t>(cols));
  const int64_t height = std::min(rows, device.limits.group_size / width);
  device.queue.parallel_for(sycl::nd_range(range_of(round_up(rows, height), round_up(cols, width)),
                                           range_of(height, width)),
                            [=](sycl::nd_item<2> item) {
                              const int64_t row = item.get_global_id(0);
                              const int64_t col = item.get_global_id(1);
                              if (row < rows && col < cols) visit(row, col);
                            });
}

// The work-items of a sub-group or a work-group, sharing the columns of one row.
template <class Group>
struct Team {
  Group group;

  bool leads() const { return group.leader(); }
  // A column goes to the same work-item each time.
  template <class Visit>
  WEFT_SCALAR void each(int64_t count, const Visit& visit) const {
    const int64_t size = group.get_local_linear_range();
    const int64_t lane = group.get_local_linear_id();
    int64_t first = 0;
    for (; first + size <= count; first += size) visit(first + lane);
    if (first + lane < count) visit(first + lane);
  }
  template <class T, class Join, class Value>
  WEFT_SCALAR T reduce(int64_t count, T own, Join join, const Value& value) const {
    each(count, [&](int64_t i) { own = join(own, value(i)); });
    return sycl::reduce_over_group(group, own, join);
  }
  template <class Value>
  WEFT_SCALAR float sum(int64_t count, const Value& value) const {
    return reduce(count, 0.0F, sycl::plus<float>(), value);
  }
  template <class Value>
  WEFT_SCALAR float largest(int64_t count, const Value& value) const {
    return reduce(count, -INFINITY, sycl::maximum<float>(), value);
  }
};
using SubGroup = Team<sycl::sub_group>;
using WorkGroup = Team<sycl::group<1>>;

// visit(team, row), by one sub-group each, whose reductions need no barrier.
template <class Visit>
void for_each_row(Device& device, int64_t rows, Visit visit) {
  const int64_t size = device.limits.group_size;
  const int64_t per_group = size / device.limits.sub_group;
  device.queue.parallel_for(
      sycl::nd_range<1>(ceil_div(rows, per_group) * size, size), [=](sycl::nd_item<1> item) {
        const sycl::sub_group team = item.get_sub_group();
        const int64_t teams = team.get_group_linear_range();
        const int64_t first = item.get_group(0) * per_group;
        const int64_t end = sycl::min(rows, first + per_group);
        for (int64_t row = first + team.get_group_linear_id(); row < end; row += teams) {
          visit(SubGroup{team}, row);
        }
      });
}

// visit(team, row), by one work-group each: for rows as long as a vocabulary.
template <class Visit>
void for_each_long_row(Device& device, int64_t rows, Visit visit) {
  const int64_t size = device.limits.team_size;
  device.queue.parallel_for(sycl::nd_range<1>(rows * size, size), [=](sycl::nd_item<1> item) {
    visit(WorkGroup{item.get_group()}, static_cast<int64_t>(item.get_group(0)));
  });
}

// Column sums take two steps: slices of the rows are summed side by side, and then the slices.
struct Slices {
  Slices(Device& device, int64_t row_count, const Tensor& totals);
  void add_to(Device& device, const Tensor& totals) const;

  WEFT_SCALAR int64_t begin(int64_t slice) const { return slice * each; }
  WEFT_SCALAR int64_t end(int64_t slice) const { return sycl::min(rows, (slice + 1) * each); }

  int64_t rows, each, count;
  float* sums;  // [count, totals.cols], or null without totals.
};

// totals[c] += the sum over rows of value(row, c), if `totals` is present.
template <class Value>
void add_column_sums(Device& device, int64_t rows, const Tensor& totals, Value value) {
  if (!totals) return;
  const Slices slices(device, rows, totals);
  for_each_element(device, slices.count, totals.cols,
                   [=, cols = totals.cols](int64_t slice, int64_t c) {
                     float sum = 0;
                     for (int64_t r = slices.begin(slice); r < slices.end(slice); ++r)
                       sum += value(r, c);
                     slices.sums[slice * cols + c] = sum;
                   });
  slices.add_to(device, totals);
}

}  // namespace weft::portable
