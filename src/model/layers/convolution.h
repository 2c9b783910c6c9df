#pragma once

#include "model/builder.h"
#include "model/tape/var.h"

namespace weft {

// A causal convolution along the tokens of each sequence, with a filter of its own for each
// channel. The tensor-parallel ranks divide the channels.
class Convolution {
 public:
  Convolution(const Builder& builder, const std::string& name, int64_t channels, int64_t taps,
              bool bias);

  int64_t channels() const { return filters_->rows; }  // This rank's.
  // x: [tokens, channels]
  Var operator()(const Var& input) const;

 private:
  const Parameter* filters_;  // [channels, taps]
  const Parameter* bias_ = nullptr;
  int64_t cache_;  // Of every position's input, so that generation can go on from any of them.
};

}  // namespace weft
