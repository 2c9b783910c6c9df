#include "model/tape/gradient.h"

namespace weft {

void GradientSlot::add(Gradient grad) {
  if (!sum_.values) {
    sum_ = std::move(grad);
    return;
  }
  if (!sum_.may_overwrite()) std::swap(sum_, grad);
  sum_ = {sum_.to_overwrite(rows_)};
  rows_.run(ops::Copy{grad.values, sum_.values, true});
}

Tensor column_sums_if(bool wanted, const Rows& rows, int64_t cols) {
  if (!wanted) return {};
  Tensor sums = rows.fixed(DType::kF32, 1, cols);
  rows.run(ops::Fill{sums});
  return sums;
}

}  // namespace weft
