#pragma once

#include "model/layers/linear_spec.h"
#include "model/tape/context_parallel.h"

namespace weft {

// A causal convolution along the tokens of each sequence, with a filter of its own for each
// channel, and perhaps a SiLU after it.
class Convolution {
 public:
  // The tensor-parallel ranks divide each of the module's parts.
  Convolution(const Builder& builder, const LinearSpec::Module& channels, int64_t taps, bool bias,
              bool silu = false);

  int64_t channels() const { return filters_->rows; }  // This rank's.
  // x: [tokens, channels]
  Var operator()(const Var& x) const;

 private:
  // On all the tokens, and the channels of this context-parallel rank.
  Var convolve(const Var& x) const;

  HeadShare share_;           // Of runs of channels.
  const Parameter* filters_;  // [channels, taps]
  const Parameter* bias_ = nullptr;
  bool silu_;
  int64_t state_;  // The last few inputs.
};

}  // namespace weft
