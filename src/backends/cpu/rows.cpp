#include <algorithm>
#include <numeric>

#include "backends/cpu/kernels.h"

namespace weft::cpu {
namespace {

constexpr int64_t kRun = 1 << 16;

// Calls work(row, first, count) on short runs, so that one long row is shared among threads too.
void for_each_run(const Tensor& shape, const std::function<void(int64_t, int64_t, int64_t)>& work) {
  const int64_t runs = ceil_div(shape.cols, kRun);
  parallel_for(shape.rows * runs, ceil_div(kRun / 4, shape.cols), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i % runs * kRun;
      work(i / runs, first, std::min(kRun, shape.cols - first));
    }
  });
}

template <class Value>
void generate(const Tensor& out, const Value& value_at) {
  for_each_run(out, [&](int64_t r, int64_t first, int64_t count) {
    for (int64_t c = first; c < first + count; ++c) {
      if (out.dtype == DType::kF32) {
        out.row<float>(r)[c] = value_at(r, c);
      } else {
        out.row<BFloat16>(r)[c] = BFloat16(value_at(r, c));
      }
    }
  });
}

void assign_row(const float* values, RowBuffer& out, int64_t row, int64_t count, bool accumulate) {
  if (!accumulate) return out.store(row, values);
  vectors().add_scaled(values, 1, out.load(row), count);
  out.store(row);
}

}  // namespace

void execute(const ops::Fill& op) {
  generate(op.out, [&](int64_t, int64_t) { return op.value; });
}

void execute(const ops::FillNormal& op) {
  generate(op.out, [&](int64_t r, int64_t c) {
    return op.stddev * op.key.normal(op.first + r * op.pitch + c);
  });
}

void execute(const ops::Copy& op) {
  for_each_run(op.out, [&](int64_t r, int64_t first, int64_t count) {
    const Tensor from = op.in.slice_cols(first, count);
    const Tensor to = op.out.slice_cols(first, count);
    RowBuffer in(from);
    RowBuffer out(to);
    assign_row(in.load(r), out, r, count, op.accumulate);
  });
}

void execute(const ops::GatherRows& op) {
  parallel_rows(op.out, [&](int64_t begin, int64_t end) {
    RowBuffer table(op.table);
    RowBuffer out(op.out);
    const Floats zeros(op.out.cols);
    for (int64_t r = begin; r < end; ++r) {
      const int32_t source = op.index.data<int32_t>()[r];
      const bool inside = source >= 0 && source < op.table.rows;
      assign_row(inside ? table.load(source) : zeros.data(), out, r, op.out.cols, op.accumulate);
    }
  });
}

// Threads take columns, so repeated indices are added in order.
void execute(const ops::ScatterRows& op) {
  parallel_for(op.in.cols, 256, [&](int64_t begin, int64_t end) {
    const Tensor columns = op.in.slice_cols(begin, end - begin);
    RowBuffer in(columns);
    for (int64_t r = 0; r < op.in.rows; ++r) {
      const int32_t target = op.index.data<int32_t>()[r];
      if (target < 0 || target >= op.table.rows) continue;
      vectors().add_scaled(in.load(r), 1, op.table.row<float>(target) + begin, columns.cols);
    }
  });
}

void execute(const ops::ColumnSum& op) {
  parallel_rows_summing(op.in, {op.out}, [&](int64_t begin, int64_t end, auto& sums) {
    RowBuffer in(op.in);
    for (int64_t r = begin; r < end; ++r) {
      vectors().add_scaled(in.load(r), 1, sums[0].data(), op.in.cols);
    }
  });
}

void execute(const ops::Sum& op) {
  std::vector<double> sums(ceil_div(op.in.cols, kRun));
  for_each_run(op.in, [&](int64_t, int64_t first, int64_t count) {
    const float* x = op.in.data<float>() + first;
    sums[first / kRun] = op.squares ? vectors().dot(x, x, count) : vectors().sum(x, count);
  });
  float& total = *op.out.data<float>();
  total = static_cast<float>(std::accumulate(sums.begin(), sums.end(), double{total}));
}

void execute(const ops::AdamW& op) {
  for_each_run(op.master, [&](int64_t, int64_t first, int64_t count) {
    float* master = op.master.data<float>() + first;
    vectors().adamw(op.rule, op.grad.data<float>() + first, master, op.mean.data<float>() + first,
                    op.variance.data<float>() + first, count);
    if (op.compute_weights)
      vectors().narrow(master, op.compute_weights.data<BFloat16>() + first, count);
  });
}

}  // namespace weft::cpu
