#include "backends/cpu/overrides.h"

namespace weft::cpu {

void execute(const ops::AdamW& op) {
  parallel_for(op.master.cols, 1 << 16, [&](int64_t begin, int64_t end) {
    float* master = op.master.data<float>() + begin;
    vectors().adamw(op.rule, op.grad.data<float>() + begin, master, op.mean.data<float>() + begin,
                    op.variance.data<float>() + begin, end - begin);
    if (op.compute_weights)
      vectors().to_bf16(master, op.compute_weights.data<BFloat16>() + begin, end - begin);
  });
}

}  // namespace weft::cpu
