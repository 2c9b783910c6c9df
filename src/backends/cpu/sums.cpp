// Sums and dot products, which a compiler doesn't vectorize well in the portable kernels.

#include <numeric>

#include "backends/cpu/overrides.h"

namespace weft::cpu {

void execute(const ops::Sum& op) {
  constexpr int64_t kPiece = 1 << 16;
  std::vector<double> sums(ceil_div(op.in.cols, kPiece));
  parallel_for(op.in.cols, kPiece, [&](int64_t begin, int64_t end) {
    const float* x = op.in.data<float>() + begin;
    const int64_t count = end - begin;
    sums[begin / kPiece] = op.squares ? vectors().dot(x, x, count) : vectors().sum(x, count);
  });
  float& total = *op.out.data<float>();
  total = static_cast<float>(std::accumulate(sums.begin(), sums.end(), double{total}));
}

bool execute(const ops::ColumnSum& op) {
  if (op.groups) return false;
  parallel_rows_summing(op.in, {op.out}, [&](int64_t begin, int64_t end, auto& sums) {
    RowBuffer in(op.in);
    for (int64_t r = begin; r < end; ++r) {
      vectors().add_scaled(in.load(r), 1, sums[0].data(), op.in.cols);
    }
  });
  return true;
}

void execute(const ops::CombineBackward& op) {
  const int64_t k = op.weights.cols;
  parallel_rows(op.grad_out, [&](int64_t begin, int64_t end) {
    RowBuffer in(op.in);
    RowBuffer grad_out(op.grad_out);
    RowBuffer grad_in(op.grad_in);
    for (int64_t copy = begin * k; copy < end * k; ++copy) {
      const int64_t place = op.places ? op.places.data<int32_t>()[copy] : copy;
      const float* grad = grad_out.load(copy / k);
      op.grad_weights.data<float>()[copy] = vectors().dot(grad, in.load(place), op.in.cols);
      vectors().affine(grad, op.weights.data<float>()[copy], 0, grad_in.blank(place), op.in.cols);
      grad_in.store(place);
    }
  });
}

}  // namespace weft::cpu
