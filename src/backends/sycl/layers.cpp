#include "backends/sycl/launch.h"

namespace weft::portable {
namespace {

// One head of one token, for Rope and its backward.
struct Rotation {
  View angles;
  const int32_t* positions;
  int64_t half;

  // Elements i and i + half, turned forward (direction 1) or back (-1).
  WEFT_SCALAR sycl::float2 turn(int64_t token, int64_t i, float low, float high,
                                float direction) const {
    const float cos = angles(positions[token], i);
    const float sin = direction * angles(positions[token], half + i);
    return {low * cos - high * sin, high * cos + low * sin};
  }
  WEFT_SCALAR sycl::float2 turn_back(const View& grad, int64_t token, int64_t first,
                                     int64_t i) const {
    return turn(token, i, grad(token, first + i), grad(token, first + half + i), -1);
  }
  WEFT_SCALAR float inverse_rms(SubGroup team, const View& x, int64_t token, int64_t first,
                                float eps) const {
    const float squares =
        team.sum(2 * half, [&](int64_t i) { return x(token, first + i) * x(token, first + i); });
    return sycl::rsqrt(squares / static_cast<float>(2 * half) + eps);
  }
};

}  // namespace

void execute(Device& device, const ops::Norm& op) {
  const View in = op.in, addend = op.addend, sum = op.sum, weight = op.weight, bias = op.bias,
             out = op.out;
  const View x = op.sum ? op.sum : op.in;
  float* stats = floats(op.stats);
  const int64_t width = op.in.cols;
  const bool centred = op.kind == ops::NormKind::kLayer;
  for_each_row(device, op.in.rows, [=, eps = op.eps](SubGroup team, int64_t r) {
    const auto average = [&](const auto& value) {
      return team.sum(width, value) / static_cast<float>(width);
    };
    if (sum) team.each(width, [&](int64_t c) { sum.put(r, c, in(r, c) + addend(r, c)); });
    const float mean = centred ? average([&](int64_t c) { return x(r, c); }) : 0;
    const float scale =
        sycl::rsqrt(average([&](int64_t c) { return (x(r, c) - mean) * (x(r, c) - mean); }) + eps);
    team.each(width, [&](int64_t c) {
      out.put(r, c, (x(r, c) - mean) * scale * weight(0, c) + (bias ? bias(0, c) : 0));
    });
    if (team.leads()) {
      stats[2 * r] = mean;
      stats[2 * r + 1] = scale;
    }
  });
}

void execute(Device& device, const ops::NormBackward& op) {
  const View in = op.in, weight = op.weight, grad_out = op.grad_out, residual = op.grad_residual,
             grad_in = op.grad_in;
  const float* stats = floats(op.stats);
  const int64_t rows = op.in.rows, width = op.in.cols;
  const bool centred = op.kind == ops::NormKind::kLayer;
  const auto unit = [=](int64_t r, int64_t c) {
    return (in(r, c) - stats[2 * r]) * stats[2 * r + 1];
  };
  // These come first, since grad_in may overwrite grad_out.
  add_column_sums(device, rows, op.grad_weight,
                  [=](int64_t r, int64_t c) { return grad_out(r, c) * unit(r, c); });
  add_column_sums(device, rows, op.grad_bias, grad_out);
  for_each_row(device, rows, [=](SubGroup team, int64_t r) {
    const auto average = [&](const auto& value) {
      return team.sum(width, value) / static_cast<float>(width);
    };
    const auto grad = [&](int64_t c) { return grad_out(r, c) * weight(0, c); };
    const float shift = centred ? average(grad) : 0;
    const float along = average([&](int64_t c) { return grad(c) * unit(r, c); });
    team.each(width, [&](int64_t c) {
      const float through = (grad(c) - shift - unit(r, c) * along) * stats[2 * r + 1];
      grad_in.put(r, c, through + (residual ? residual(r, c) : 0));
    });
  });
  add_column_sums(device, rows, op.grad_in_sum, grad_in);
}

void execute(Device& device, const ops::Activation& op) {
  const View in = op.in, out = op.out;
  const int64_t width = op.out.cols;
  for_each_element(device, op.out.rows, width,
                   [=, kind = op.kind, gated = op.gated()](int64_t r, int64_t c) {
                     const float x = in(r, c);
                     const float value =
                         ops::activation_value(kind, x, ops::sigmoid(ops::gate_argument(kind, x)));
                     out.put(r, c, gated ? value * in(r, width + c) : value);
                   });
}

void execute(Device& device, const ops::ActivationBackward& op) {
  const View in = op.in, grad_out = op.grad_out, grad_in = op.grad_in, out = op.out;
  const int64_t width = op.grad_out.cols;
  const Slices slices(device, op.in.rows, op.grad_in_sum);
  for_each_element(device, slices.count, width,
                   [=, kind = op.kind, gated = op.gated()](int64_t slice, int64_t c) {
                     float x_sum = 0, up_sum = 0;
                     for (int64_t r = slices.begin(slice); r < slices.end(slice); ++r) {
                       const float x = in(r, c);
                       const float up = gated ? in(r, width + c) : 1;
                       const float grad = grad_out(r, c);
                       const float gate = ops::sigmoid(ops::gate_argument(kind, x));
                       const float value = ops::activation_value(kind, x, gate);
                       const float grad_x = grad * up * ops::activation_slope(kind, x, gate);
                       grad_in.put(r, c, grad_x);
                       if (gated) grad_in.put(r, width + c, grad * value);
                       if (out) out.put(r, c, value * up);
                       x_sum += grad_x;
                       up_sum += grad * value;
                     }
                     if (slices.sums == nullptr) return;
                     float* sums = slices.sums + slice * width * (gated ? 2 : 1);
                     sums[c] = x_sum;
                     if (gated) sums[width + c] = up_sum;
                   });
  slices.add_to(device, op.grad_in_sum);
}

void execute(Device& device, const ops::Rope& op) {
  const View in = op.in, out = op.out, q_weight = op.q_weight, k_weight = op.k_weight;
  const int64_t queries = op.heads.query_heads, heads = queries + op.heads.kv_heads,
                half = op.heads.dim / 2;
  const Rotation rotation{op.angles, integers(op.positions), half};
  for_each_row(device, op.in.rows * heads, [=, eps = op.eps](SubGroup team, int64_t row) {
    const int64_t t = row / heads, first = row % heads * 2 * half;
    const View weight = row % heads < queries ? q_weight : k_weight;
    const float scale = weight ? rotation.inverse_rms(team, in, t, first, eps) : 1;
    const auto x = [&](int64_t i) {
      return in(t, first + i) * (weight ? scale * weight(0, i) : 1);
    };
    team.each(half, [&](int64_t i) {
      const sycl::float2 turned = rotation.turn(t, i, x(i), x(half + i), 1);
      out.put(t, first + i, turned[0]);
      out.put(t, first + half + i, turned[1]);
    });
  });
}

void execute(Device& device, const ops::RopeBackward& op) {
  const View in = op.in, grad = op.grad, q_weight = op.q_weight, k_weight = op.k_weight;
  const int64_t tokens = op.grad.rows, queries = op.heads.query_heads,
                heads = queries + op.heads.kv_heads;
  const int64_t dim = op.heads.dim, half = dim / 2;
  const Rotation rotation{op.angles, integers(op.positions), half};
  float* scales = op.q_weight ? device.workspace<float>(tokens * heads) : nullptr;
  if (op.q_weight) {
    for_each_row(device, tokens * heads, [=, eps = op.eps](SubGroup team, int64_t row) {
      const float scale = rotation.inverse_rms(team, in, row / heads, row % heads * dim, eps);
      if (team.leads()) scales[row] = scale;
    });
  }
  const auto add_weight_gradient = [&](const Tensor& totals, int64_t begin, int64_t end) {
    add_column_sums(device, tokens, totals, [=](int64_t t, int64_t i) {
      float sum = 0;
      for (int64_t h = begin; h < end; ++h) {
        const sycl::float2 pair = rotation.turn_back(grad, t, h * dim, i < half ? i : i - half);
        sum += (i < half ? pair[0] : pair[1]) * in(t, h * dim + i) * scales[t * heads + h];
      }
      return sum;
    });
  };
  add_weight_gradient(op.grad_q_weight, 0, queries);
  add_weight_gradient(op.grad_k_weight, queries, heads);
  for_each_row(device, tokens * heads, [=](SubGroup team, int64_t row) {
    const int64_t t = row / heads, first = row % heads * dim;
    const View weight = row % heads < queries ? q_weight : k_weight;
    const auto unit = [&](int64_t i) {
      return sycl::float2(in(t, first + i), in(t, first + half + i)) * scales[row];
    };
    const auto weighted = [&](int64_t i) {
      const sycl::float2 pair = rotation.turn_back(grad, t, first, i);
      return weight ? pair * sycl::float2(weight(0, i), weight(0, half + i)) : pair;
    };
    const float along =
        weight ? team.sum(half, [&](int64_t i) { return sycl::dot(weighted(i), unit(i)); }) : 0;
    team.each(half, [&](int64_t i) {
      sycl::float2 pair = weighted(i);
      if (weight) pair = (pair - unit(i) * (along / static_cast<float>(dim))) * scales[row];
      grad.put(t, first + i, pair[0]);
      grad.put(t, first + half + i, pair[1]);
    });
  });
}

}  // namespace weft::portable
