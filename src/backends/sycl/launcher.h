#pragma once

// Spreads the portable kernels over a SYCL device. It uses no atomics, so every sum has a fixed
// order and a run repeats bit for bit.

#include <algorithm>
#include <bit>

#include "backends/sycl/device.h"
#include "kernels/launch.h"
#include "kernels/ordered_sums.h"

namespace weft::sycl_backend {

using kernels::TypedView;
using kernels::View;

// The work-items of a sub-group or a work-group.
template <class Group>
struct Lanes {
  using Sum = float;
  Group group;

  int lane() const { return group.get_local_linear_id(); }
  int size() const { return group.get_local_linear_range(); }
  template <class Visit>
  WEFT_SCALAR void each(int count, const Visit& visit) const {
    int first = 0;
    for (; first + size() <= count; first += size()) visit(first + lane());
    if (first + lane() < count) visit(first + lane());
  }
  template <class T>
  WEFT_SCALAR T total(T value) const {
    return sycl::reduce_over_group(group, value, sycl::plus<T>());
  }
  template <class T>
  WEFT_SCALAR T maximum(T value) const {
    return sycl::reduce_over_group(group, value, sycl::maximum<T>());
  }
  WEFT_SCALAR int total_before(int value) const {
    return sycl::exclusive_scan_over_group(group, value, sycl::plus<int>());
  }
  WEFT_SCALAR void barrier() const { sycl::group_barrier(group); }
};
using SubGroup = kernels::Team<Lanes<sycl::sub_group>>;
using WorkGroup = kernels::Team<Lanes<sycl::group<1>>>;

struct Launcher {
  // Neighbouring work-items take neighbouring values, and the compiler joins their accesses.
  static constexpr int kPack = 1;
  using Bf16View = kernels::PackedView<1>;

  Device& device;

  template <int N, class Body>
  void for_each_pack(int64_t rows, int64_t cols, const Body& body) const {
    static_assert(N == 1);
    const int64_t width =
        std::min<int64_t>(device.limits.group_size, std::bit_ceil<uint64_t>(cols));
    const int64_t height = std::min(rows, device.limits.group_size / width);
    const sycl::range<2> all(round_up(rows, height), round_up(cols, width)), group(height, width);
    device.queue.parallel_for(sycl::nd_range(all, group), [=](sycl::nd_item<2> item) {
      const int64_t row = item.get_global_id(0), col = item.get_global_id(1);
      if (row < rows && col < cols) body(row, col);
    });
  }

  template <class Body>
  void for_each_row(int64_t rows, int64_t cols, const Body& body) const {
    if (kernels::wants_large_teams(rows, cols)) {
      const int64_t size = device.limits.team_size;
      device.queue.parallel_for(sycl::nd_range<1>(rows * size, size), [=](sycl::nd_item<1> item) {
        body(WorkGroup{{item.get_group()}}, static_cast<int64_t>(item.get_group(0)));
      });
      return;
    }
    const int64_t size = device.limits.group_size, per_group = size / device.limits.sub_group;
    const sycl::nd_range<1> range(ceil_div(rows, per_group) * size, size);
    device.queue.parallel_for(range, [=](sycl::nd_item<1> item) {
      const sycl::sub_group team = item.get_sub_group();
      const int64_t teams = team.get_group_linear_range();
      const int64_t first = item.get_group(0) * per_group;
      const int64_t end = sycl::min(rows, first + per_group);
      for (int64_t row = first + team.get_group_linear_id(); row < end; row += teams)
        body(SubGroup{{team}}, row);
    });
  }

  static constexpr int kStrip = 1;
  template <class Body>
  void for_each_strip(int64_t rows, int64_t cols, const Body& body) const {
    for_each_pack<kStrip>(rows, cols, body);
  }

  template <int N, class Body>
  void add_column_sums(int64_t rows, int64_t cols, float* totals, const Body& body) const {
    kernels::add_column_sums_in_order<N>(*this, rows, cols, totals, body, [&](int64_t count) {
      return device.workspace(count, Device::kPartialSums);
    });
  }

  void* scratch(int64_t bytes) const { return device.workspace(ceil_div(bytes, 4)); }
};

}  // namespace weft::sycl_backend
