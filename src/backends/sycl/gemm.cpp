// Matmul and gemm_batch: oneMKL where it has the case, and otherwise one tiled kernel.

#include "backends/sycl/launcher.h"

namespace weft::sycl_backend {
namespace {

constexpr int kEach = 4;    // A work-item holds kEach × kEach sums.
constexpr int kDepth = 16;  // The terms that pass through local memory at a time.

// Restricts a matmul to one group of a Matmul: its rows of A as stored, and its bias.
template <class Gemm>
WEFT_SCALAR void keep_group(Gemm& one, const int32_t* groups, int64_t index) {
  const int64_t begin = groups[index], end = groups[index + 1];
  if (one.bias != nullptr)
    one.bias = static_cast<const typename Gemm::Out*>(one.bias) + index * one.n;
  one.a.first = static_cast<typename Gemm::In*>(one.a.first) + begin * one.a.ld;
  if (one.a.transposed) {
    one.b.first = static_cast<typename Gemm::In*>(one.b.first) + begin * one.b.ld;
    one.k = end - begin;
  } else {
    one.c.first = static_cast<typename Gemm::Out*>(one.c.first) + begin * one.c.ld;
    one.m = end - begin;
  }
}

// A square work-group computes the square of C at (top, left). `a` and `b` are [kDepth, tile].
template <class Gemm, class Factor>
WEFT_SCALAR void multiply_tile(const sycl::nd_item<3>& item, const Gemm& one, int64_t top,
                               int64_t left, Factor* a, Factor* b) {
  const int64_t side = item.get_local_range(2), tile = side * kEach;
  const int64_t y = item.get_local_id(1), x = item.get_local_id(2);
  // Neighbouring work-items read neighbouring elements, whichever way the matrix lies.
  const auto stage = [&](Factor* local, bool along_depth, const auto& value) {
    for (int64_t d = along_depth ? x : y; d < kDepth; d += side) {
      for (int i = 0; i < kEach; ++i) {
        const int64_t across = i * side + (along_depth ? y : x);
        local[d * tile + across] = value(d, across);
      }
    }
  };
  typename Gemm::Sum sums[kEach][kEach] = {};
  for (int64_t first = 0; first < one.k; first += kDepth) {
    stage(a, !one.a.transposed, [&](int64_t d, int64_t r) {
      return top + r < one.m && first + d < one.k ? Gemm::load(one.a, top + r, first + d)
                                                  : Factor{};
    });
    stage(b, one.b.transposed, [&](int64_t d, int64_t c) {
      return left + c < one.n && first + d < one.k ? Gemm::load(one.b, first + d, left + c)
                                                   : Factor{};
    });
    sycl::group_barrier(item.get_group());
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
#pragma unroll
        for (int j = 0; j < kEach; ++j) {
          sums[i][j] = sums[i][j] + a[d * tile + i * side + y] * b[d * tile + j * side + x];
        }
      }
    }
    sycl::group_barrier(item.get_group());
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      const int64_t row = top + i * side + y, col = left + j * side + x;
      if (row < one.m && col < one.n) one.store(row, col, sums[i][j]);
    }
  }
}

// With `groups`, matmul i has only the rows [groups[i], groups[i + 1]), which the host never sees.
template <class Gemm>
void multiply_tiled(Device& device, const Gemm& gemm, const int32_t* groups) {
  using Factor = typename Gemm::Factor;
  const int64_t rows =
      groups != nullptr && !gemm.a.transposed ? ceil_div(gemm.m, gemm.count) : gemm.m;
  const bool large = device.limits.group_size >= 256 && std::max(rows, gemm.n) > 32 &&
                     device.limits.local_bytes >= int64_t{2 * kDepth * 16 * kEach * sizeof(Factor)};
  const int64_t side = large ? 16 : 8, tile = side * kEach;
  const sycl::range<3> local(1, side, side);
  const sycl::range<3> tiles(gemm.count, ceil_div(rows, tile), ceil_div(gemm.n, tile));
  device.queue.submit([&](sycl::handler& handler) {
    const sycl::local_accessor<Factor> a(kDepth * tile, handler), b(kDepth * tile, handler);
    handler.parallel_for(sycl::nd_range(tiles * local, local), [=](sycl::nd_item<3> item) {
      const int64_t index = item.get_group(0);
      Gemm one = gemm.single(index);
      if (groups != nullptr) keep_group(one, groups, index);
      for (int64_t top = item.get_group(1) * tile; top < one.m;
           top += item.get_group_range(1) * tile) {
        multiply_tile(item, one, top, item.get_group(2) * tile, &a[0], &b[0]);
      }
    });
  });
}

void multiply_tiled(Device& device, const ops::Gemm& gemm, const int32_t* groups) {
  ops::with_types(gemm, [&](const auto& typed) { multiply_tiled(device, typed, groups); });
}

// Whether oneMKL's result is the one that weft defines. A processor without VNNI saturates int8
// products in pairs, and a half result is summed in half.
bool suits_onemkl(const Device& device, const ops::Gemm& gemm) {
  const bool on_processor = device.queue.get_device().is_cpu();
  if (gemm.in == ops::Number::kI8) {
    return !on_processor && gemm.out == ops::Number::kI32 && gemm.alpha.is(1) &&
           gemm.sums_fit_in_c();
  }
  // On a processor it also rewrites what lies between the rows of a bf16 result.
  const bool dense = gemm.c.ld == gemm.n && gemm.c.stride <= gemm.m * gemm.n;
  if (on_processor && gemm.out == ops::Number::kBF16 && !dense) return false;
  return gemm.k > 0 && gemm.out != ops::Number::kF16;
}

}  // namespace

void multiply(Device& device, const ops::Gemm& gemm) {
  if (!suits_onemkl(device, gemm) || !multiply_with_onemkl(device, gemm))
    multiply_tiled(device, gemm, nullptr);
}

void execute(Device& device, const ops::Matmul& op) {
  if (is_fp8(op.a.dtype)) fail_unsupported(op.a.dtype);
  ops::Gemm gemm = ops::Gemm::of(op);
  if (op.groups) {
    const Tensor& weights = gemm.a.transposed ? op.out : op.b;
    gemm.count = op.group_count();
    (gemm.a.transposed ? gemm.c : gemm.b).stride = weights.rows / gemm.count * weights.stride;
    return multiply_tiled(device, gemm, op.groups.data<int32_t>());
  }
  if (kHasOneMkl && op.bias && !op.accumulate) {  // oneMKL has no bias, but can add to one.
    const View bias = op.bias, out = op.out;
    Launcher{device}.for_each_pack<1>(gemm.m, gemm.n,
                                      [=](int64_t r, int64_t c) { out.put(r, c, bias(0, c)); });
    gemm.bias = nullptr;
    gemm.beta = {1, 0};
  }
  multiply(device, gemm);
}

}  // namespace weft::sycl_backend
