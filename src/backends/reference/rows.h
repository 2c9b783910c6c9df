#pragma once

#include "backends/reference/values.h"
#include "core/parallel.h"

namespace weft::reference {

template <class Value>
void assign(const Tensor& out, bool accumulate, const Value& value_at) {
  parallel_for(out.rows, 16, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      for (int64_t c = 0; c < out.cols; ++c) put(out, r, c, value_at(r, c), accumulate);
    }
  });
}

inline void multiply(const ops::Matmul& op) {
  const double scale = op.scale * (op.a_scale ? get(op.a_scale, 0, 0) * get(op.b_scale, 0, 0) : 1);
  assign(op.out, op.accumulate, [&](int64_t r, int64_t c) {
    double sum = 0;
    for (int64_t i = 0; i < op.depth(); ++i) {
      sum += (op.form == ops::MatmulForm::kAtB ? get(op.a, i, r) : get(op.a, r, i)) *
             (op.form == ops::MatmulForm::kABt ? get(op.b, c, i) : get(op.b, i, c));
    }
    return scale * sum + (op.bias ? get(op.bias, 0, c) : 0);
  });
}

inline void execute(const ops::Fill& op) {
  assign(op.out, false, [&](int64_t, int64_t) { return op.value; });
}

inline void execute(const ops::FillNormal& op) {
  assign(op.out, false, [&](int64_t r, int64_t c) {
    return op.stddev * op.key.normal(op.first + r * op.pitch + c);
  });
}

inline void execute(const ops::Copy& op) {
  assign(op.out, op.accumulate, [&](int64_t r, int64_t c) { return op.scale * get(op.in, r, c); });
}

inline void execute(const ops::GatherRows& op) {
  assign(op.out, op.accumulate, [&](int64_t r, int64_t c) {
    const int32_t source = index_at(op.index, 0, r);
    return source >= 0 && source < op.table.rows ? get(op.table, source, c) : 0;
  });
}

inline void execute(const ops::ScatterRows& op) {
  for (int64_t r = 0; r < op.in.rows; ++r) {
    const int32_t target = index_at(op.index, 0, r);
    if (target < 0 || target >= op.table.rows) continue;
    add_to(op.table.slice_rows(target, 1), get_row(op.in, r));
  }
}

inline void execute(const ops::ColumnSum& op) {
  assign(op.out, true, [&](int64_t group, int64_t c) {
    const int64_t begin = op.groups ? index_at(op.groups, 0, group) : 0;
    const int64_t end = op.groups ? index_at(op.groups, 0, group + 1) : op.in.rows;
    double sum = 0;
    for (int64_t r = begin; r < end; ++r) sum += get(op.in, r, c);
    return sum;
  });
}

inline void execute(const ops::Sum& op) {
  double sum = 0;
  for (const double value : get_row(op.in, 0)) sum += op.squares ? value * value : value;
  add_to(op.out, {sum});
}

inline void execute(const ops::Matmul& op) {
  if (!op.groups) return multiply(op);
  for (int64_t g = 0; g < op.group_count(); ++g) {
    multiply(op.group(g, index_at(op.groups, 0, g), index_at(op.groups, 0, g + 1)));
  }
}

inline void execute(const ops::Quantize& op) {
  const auto& [out, last_scale, may_keep] = op.to;
  const Tensor in = Tensor::on_host(DType::kF32, op.in.rows, op.in.cols);
  assign(in, false, [&](int64_t r, int64_t c) {
    return get(op.in, r, c) * (op.multipliers ? get(op.multipliers, r, 0) : 1);
  });
  double peak = 0;
  for (const float value : to_floats(in)) peak = std::max<double>(peak, std::abs(value));
  float& scale = *last_scale.data<float>();
  scale = ops::next_fp8_scale(static_cast<float>(peak), out.type(), scale, may_keep);
  *out.scale.data<float>() = scale;
  assign(out.values, false, [&](int64_t r, int64_t c) { return get(in, r, c) / scale; });
  assign(out.transposed, false,
         [&](int64_t r, int64_t c) { return c < in.rows ? get(in, c, r) / scale : 0; });
}

}  // namespace weft::reference
