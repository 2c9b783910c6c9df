#pragma once

#include "ops/matmul.h"

namespace weft::ops {

// The backward of LoRA's second matmul, low_rank · bᵀ. Both of its matmuls read grad_out, which is
// far larger than all else, so a kernel for the whole moves half the bytes.
//
//   grad_b += grad_outᵀ · low_rank,   and then   low_rank = scale · grad_out · b
struct LowRankBackward {
  // One adapter's part of `b`, which is zero elsewhere. Each rank belongs to one block.
  struct Block {
    int64_t first_output, first_rank;
    Tensor grad_b;  // fp32 [groups * its outputs, its rank]
  };

  Tensor grad_out;  // [tokens, outputs]
  Tensor b;         // [groups * outputs, ranks]
  Tensor low_rank;  // [tokens, ranks]
  std::vector<Block> blocks;
  float scale = 1;
  Tensor groups;  // Optional, as in Matmul.

  Matmul gradient_of_b(const Block& block) const {
    const int64_t outputs = block.grad_b.rows / (groups ? groups.cols - 1 : 1);
    return {.form = MatmulForm::kAtB,
            .a = grad_out.slice_cols(block.first_output, outputs),
            .b = low_rank.slice_cols(block.first_rank, block.grad_b.cols),
            .out = block.grad_b,
            .groups = groups,
            .accumulate = true};
  }
  Matmul gradient_of_low_rank() const {
    return {MatmulForm::kAB, grad_out, b, low_rank, {}, groups, scale};
  }

  Signature signature() {
    const int64_t count = groups ? groups.cols - 1 : 1;
    Signature whole{
        "low_rank_backward",
        {strided(like("grad_out", grad_out, kRead, grad_out)),
         shaped("b", b, kRead, grad_out.dtype, count * grad_out.cols, b.cols),
         optional(indices("groups", groups, groups.cols)),
         strided(shaped("low_rank", low_rank, kUpdate, grad_out.dtype, grad_out.rows, b.cols))}};
    constexpr std::string_view kNames[] = {"grad_b0", "grad_b1", "grad_b2", "grad_b3",
                                           "grad_b4", "grad_b5", "grad_b6", "grad_b7"};
    require(blocks.size() <= std::size(kNames), "low_rank_backward: there are too many blocks");
    int64_t ranks = 0;
    for (size_t i = 0; i < blocks.size(); ++i) {
      auto& [first_output, first_rank, grad_b] = blocks[i];
      const int64_t outputs = grad_b.rows / count;
      require(first_rank == ranks && first_output >= 0 && first_output + outputs <= grad_out.cols,
              "low_rank_backward: the blocks should follow each other within b");
      whole.arguments.push_back(
          shaped(kNames[i], grad_b, kUpdate, kF32, count * outputs, grad_b.cols));
      whole.flops += 4 * static_cast<double>(grad_out.rows * outputs * grad_b.cols);
      ranks += grad_b.cols;
    }
    require(ranks == b.cols, "low_rank_backward: the blocks should have all of b's ranks");
    return whole;
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher, class Run>
void launch(Launcher& /*launcher*/, const ops::LowRankBackward& op, const Run& run) {
  for (const ops::LowRankBackward::Block& block : op.blocks) run(op.gradient_of_b(block));
  run(op.gradient_of_low_rank());
}

}  // namespace weft::kernels
