#pragma once

#include "ops/adamw.h"
#include "ops/codebook.h"

namespace weft::ops {

// AdamW with its moments in 8 bits. The step is computed in fp32, before they are rounded again.
struct AdamW8 {
  struct Moment {
    Tensor book;    // A Codebook.
    Tensor codes;   // int32 [1, n / 4]: a byte for each value.
    Tensor scales;  // fp32: one for each block, of which the last may be short.
  };

  AdamWRule rule{};
  Tensor master, grad;  // fp32 [1, n]. `grad` is left zero.
  Moment mean, variance;
  Tensor compute_weights;  // Optional, bf16: the new weights, for the matmuls.

  Signature signature() {
    const int64_t n = master.cols, blocks = ceil_div(n, Codebook::kBlock);
    return {"adamw8",
            {shaped("master", master, kUpdate, kF32, 1, n), like("grad", grad, kUpdate, master),
             records<Codebook>("mean_book", mean.book, 1),
             shaped("mean_codes", mean.codes, kUpdate, kI32, 1, ceil_div(n, 4)),
             shaped("mean_scales", mean.scales, kUpdate, kF32, 1, blocks),
             records<Codebook>("variance_book", variance.book, 1),
             shaped("variance_codes", variance.codes, kUpdate, kI32, 1, ceil_div(n, 4)),
             shaped("variance_scales", variance.scales, kUpdate, kF32, 1, blocks),
             optional(shaped("compute_weights", compute_weights, kWrite, kBF16, 1, n))},
            elements(master)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

// A team takes a block. It computes the new moments twice: for their scales, and then for good.
template <class Launcher>
void launch(Launcher& launcher, const ops::AdamW8& op) {
  using ops::Codebook;
  const TypedView<float> master = op.master, grad = op.grad;
  const TypedView<float> mean_scales = op.mean.scales, variance_scales = op.variance.scales;
  const TypedView<uint8_t> mean_codes = op.mean.codes, variance_codes = op.variance.codes;
  const auto* means = ops::records_in<Codebook>(op.mean.book);
  const auto* variances = ops::records_in<Codebook>(op.variance.book);
  const View compute_weights = op.compute_weights;
  const ops::AdamWRule rule = op.rule;
  const int64_t count = op.master.cols;
  for_each_row(
      launcher, op.mean.scales.cols, Codebook::kBlock, [=] WEFT_DEVICE(auto team, int64_t block) {
        const int64_t first = block * Codebook::kBlock;
        const int size = first + Codebook::kBlock < count ? Codebook::kBlock : count - first;
        const float old_mean_scale = mean_scales[block];
        const float old_variance_scale = variance_scales[block];

        float least = 0, most = 0, largest = 0;
        team.each(size, [&](int at) {
          const int64_t i = first + at;
          float mean = means->decode(mean_codes[i], old_mean_scale);
          float variance = variances->decode(variance_codes[i], old_variance_scale);
          rule.advance(grad[i], mean, variance);
          least = mean < least ? mean : least;
          most = mean > most ? mean : most;
          largest = variance > largest ? variance : largest;
        });
        least = -team.maximum(-least);
        const float mean_scale = Codebook::scale_between(least, team.maximum(most));
        const float variance_scale = team.maximum(largest);

        team.each(size, [&](int at) {
          const int64_t i = first + at;
          float weight = master[i];
          float mean = means->decode(mean_codes[i], old_mean_scale);
          float variance = variances->decode(variance_codes[i], old_variance_scale);
          rule.apply(grad[i], weight, mean, variance);
          master[i] = weight;
          grad[i] = 0;
          if (compute_weights) compute_weights.put(0, i, weight);
          mean_codes[i] = means->encode(mean, mean_scale);
          variance_codes[i] = variances->encode(variance, variance_scale);
        });
        if (!team.leads()) return;
        mean_scales[block] = mean_scale;
        variance_scales[block] = variance_scale;
      });
}

}  // namespace weft::kernels
