#pragma once

#include <deque>

#include "ops/quantize.h"
#include "weights/regions.h"

namespace weft {

// A tensor of the whole model, as its files name it.
struct Weight {
  std::string name;
  int64_t rows = 1, cols = 0;
  bool is_vector = false;
  bool transposed = false;  // Files hold it as [inputs, outputs], as GPT-2's do.

  Region whole() const { return {name, 0, 0, rows, cols}; }
  std::vector<int64_t> stored_shape() const {
    if (is_vector) return {cols};
    return transposed ? std::vector{cols, rows} : std::vector{rows, cols};
  }
};

// This rank's rectangle of a Weight.
struct Piece {
  Weight weight;
  int64_t row = 0, col = 0;
  int64_t rows = 0, cols = 0;

  Region region() const { return {weight.name, row, col, rows, cols}; }
};

// What the tensor-parallel ranks hold of a parameter.
enum class Spread : uint8_t {
  kSplit,    // Each its own part.
  kCopied,   // The same values, and the same gradient.
  kPartial,  // The same values, and gradients that must be summed.
};

// A matrix or vector that a layer computes with: its pieces end to end, such as q, k and v, and
// then zeros as padding.
struct Parameter {
  int64_t rows = 1, cols = 0;
  std::vector<Piece> pieces;
  float mean = 0, stddev = 0;  // Of its random start.
  Spread spread = Spread::kCopied;
  bool frozen = false;
  bool is_adapter = false;
  bool is_expert = false;
  bool suits_fp8 = false;

  // Set by the ParameterStore, while the parameter's unit is open. A frozen one has no gradient.
  Tensor value, grad;
  // In an fp8 job: the value again, and ops::Quantize's guesses for it, for its inputs and for
  // their results' gradients.
  ops::Quantized fp8;
  Tensor guess, input_guess, gradient_guess;

  int64_t size() const { return rows * cols; }
  bool decays() const { return !pieces.front().weight.is_vector; }
};

// Parameters that are used together, and so are gathered and reduced together: a block, or a table.
struct Unit {
  std::deque<Parameter> parameters;
  // For a tied embedding that both ends of a pipeline hold.
  enum class Tie : uint8_t { kNone, kOriginal, kCopy } tie = Tie::kNone;

  const Parameter* add(Parameter parameter) {
    return &parameters.emplace_back(std::move(parameter));
  }
};

}  // namespace weft
