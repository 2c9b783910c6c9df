#pragma once

// What a model's layers declare. Their values are elsewhere, in Weights.

#include <deque>

#include "weights/regions.h"

namespace weft {

// The name, in buckets and in checkpoints, of the copy of the weights that the optimizer updates.
inline constexpr char kMasterWeights[] = "master";

// A tensor of the whole model, as its files name it.
struct Weight {
  // How files hold the [rows, cols] matrix.
  enum class Form : uint8_t {
    kMatrix,
    kVector,      // [cols]
    kTransposed,  // [cols, rows], as GPT-2's linear layers are.
    kDepthwise,   // [rows, 1, cols]: a convolution with one filter for each channel.
  };

  std::string name;
  int64_t rows = 1, cols = 0;
  Form form = Form::kMatrix;
  bool stays_fp32 = false;  // Whatever the job's precision, on the device and in files.

  bool is_vector() const { return form == Form::kVector; }
  bool is_transposed() const { return form == Form::kTransposed; }
  Region whole() const { return {name, 0, 0, rows, cols}; }
  std::vector<int64_t> stored_shape() const {
    if (is_vector()) return {cols};
    if (form == Form::kDepthwise) return {rows, 1, cols};
    return is_transposed() ? std::vector{cols, rows} : std::vector{rows, cols};
  }
};

// This rank's rectangle of a Weight.
struct Piece {
  Weight weight;
  int64_t row = 0, col = 0;
  int64_t rows = 0, cols = 0;

  static Piece all_of(const Weight& weight) { return {weight, 0, 0, weight.rows, weight.cols}; }
  Region region() const { return {weight.name, row, col, rows, cols}; }
};

// What the tensor-parallel ranks hold of a parameter.
enum class Placement : uint8_t {
  kSplit,       // Each its own part.
  kReplicated,  // The same values, and the same gradient.
  kPartial,     // The same values, and gradients that must be summed.
};

// A matrix or vector that a layer computes with: its pieces end to end, such as q, k and v, and
// then zeros as padding.
struct Parameter {
  int64_t rows = 1, cols = 0;
  std::vector<Piece> pieces;
  float mean = 0, stddev = 0;  // Of its random start.
  Placement placement = Placement::kReplicated;
  bool frozen = false;
  bool is_adapter = false;  // Under LoRA it is trained, and is saved in the adapter.
  bool is_expert = false;
  // A dense linear layer's matrix, which a format may hold in its own way.
  bool is_projection = false;
  bool is_head = false;            // The same for the head's table, but only for the backward.
  bool may_be_packed = false;      // A projection, or a matrix of experts.
  bool is_read_as_matrix = false;  // Besides being multiplied with, as for DoRA's norms.
  Packing packing;                 // Only a frozen one has any.

  int64_t size() const { return rows * cols; }
  bool decays() const { return !pieces.front().weight.is_vector(); }
};

// A matrix that a layer computes from its parameters, and keeps until they change.
struct Derived {
  int64_t rows = 0, cols = 0;
  bool is_fp32 = false;  // Otherwise it has the activations' type.
};

// Parameters that are used together, and so are gathered and reduced together, as in FSDP: a
// block's, or a table.
struct Unit {
  std::deque<Parameter> parameters;
  std::deque<Derived> derived;
  // For a tied embedding that both ends of a pipeline hold.
  enum class Tie : uint8_t { kNone, kOriginal, kCopy } tie = Tie::kNone;

  const Parameter* add(Parameter parameter) {
    return &parameters.emplace_back(std::move(parameter));
  }
  const Derived* add_derived(Derived matrix) { return &derived.emplace_back(matrix); }
};

}  // namespace weft
