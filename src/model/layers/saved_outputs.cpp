#include "model/layers/saved_outputs.h"

namespace weft {

SavedOutputs::SavedOutputs(const Builder& builder, const Parameter& whole) {
  if (!builder.trainable || builder.lora.saved_weights.empty() || builder.saves(whole)) return;
  int64_t offset = 0, size = 0;
  std::vector<Piece> pieces;
  const auto end_run = [&] {
    if (pieces.empty()) return;
    const int64_t cols = pieces[0].weight.is_vector() ? size : whole.cols;
    runs_.push_back({offset - size, builder.add({size / cols, cols, std::exchange(pieces, {}),
                                                 whole.mean, whole.stddev, whole.placement})});
    size = 0;
  };
  for (const Piece& piece : whole.pieces) {
    if (builder.lora.saves(piece.weight)) {
      pieces.push_back(piece);
      size += piece.rows * piece.cols;
    } else {
      end_run();
    }
    offset += piece.rows * piece.cols;
  }
  end_run();
}

void SavedOutputs::copy_into(const Tensor& whole, const Weights& weights, const Rows& rows) const {
  for (const auto& [offset, own] : runs_)
    rows.run(ops::Copy{weights.value(own).flat(), whole.flat().slice_cols(offset, own->size())});
}

void SavedOutputs::add_weight_gradients(const Weights& weights, const Rows& rows,
                                        const Tensor& grad, const Tensor& x) const {
  for (const auto& [offset, own] : runs_) {
    rows.run(ops::Matmul{.form = ops::MatmulForm::kAtB,
                         .a = grad.slice_cols(offset / own->cols, own->rows),
                         .b = x,
                         .out = weights.grad(own),
                         .accumulate = true});
  }
}

void SavedOutputs::add_bias_gradients(const Weights& weights, const Rows& rows,
                                      const Tensor& grad) const {
  for (const auto& [offset, own] : runs_) {
    rows.run(ops::ColumnSum{rows.copy_of(grad.slice_cols(offset, own->cols), grad.dtype),
                            weights.grad(own)});
  }
}

}  // namespace weft
