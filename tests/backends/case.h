#pragma once

#include <cstring>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "ops/backend.h"

namespace weft::test {

// A few operations over host tensors that the case owns, to be run on any back end.
class Case {
 public:
  Case(std::string case_name, DType value_type) : name(std::move(case_name)), dtype(value_type) {}

  Tensor random(int64_t rows, int64_t cols, float stddev = 1) {
    return random(dtype, rows, cols, stddev);
  }
  Tensor random(DType type, int64_t rows, int64_t cols, float stddev = 1);
  // Full of NaN, or -1, so that an element left unwritten shows.
  Tensor output(int64_t rows, int64_t cols) { return output(dtype, rows, cols); }
  Tensor output(DType type, int64_t rows, int64_t cols);
  Tensor integers(const std::vector<int32_t>& values);
  Tensor floats(const std::vector<float>& values);
  Tensor random_integers(int64_t count, int32_t least, int32_t most);
  // As ops::records() describes them.
  template <class Record>
  Tensor records(const std::vector<Record>& list) {
    std::vector<int32_t> words(list.size() * sizeof(Record) / sizeof(int32_t));
    std::memcpy(words.data(), list.data(), list.size() * sizeof(Record));
    return integers(words).reshape(std::ssize(list), sizeof(Record) / sizeof(int32_t));
  }
  ops::Sequences sequences(const std::vector<int32_t>& lengths);

  // Runs the operations on copies of the tensors, and returns those copies afterwards.
  std::vector<Tensor> run_on(Backend& backend) const;
  size_t owner_of(const Tensor& view) const;
  // The same view, of the copy that run_on returned.
  Tensor view_in(const std::vector<Tensor>& copies, const Tensor& view) const;

  std::string name;
  DType dtype;
  std::vector<Tensor> tensors;
  std::vector<ops::Op> ops;
  std::vector<Tensor> unspecified;  // Left as each back end likes, for a later operation to read.
  bool is_replayed = false;  // The results are those of a second run, which may be a graph's.

  // What the error bound is derived from.
  int64_t terms = 1;      // In the longest sum.
  int64_t roundings = 0;  // To `dtype`, that a back end may make before the result's own.

  // For finite differences: the backward operations give `gradients` of the sum over `results` of
  // value · gradient.
  struct Pair {
    Tensor value, gradient;
  };
  std::vector<Pair> results, gradients;

 private:
  Tensor own(Tensor tensor);
  std::deque<std::vector<int32_t>> starts_;
};

using enum DType;
using Cases = std::deque<Case>;
using Shape = std::pair<int64_t, int64_t>;

// An MLP's activation over `both` = [gate | up], or over `up` alone, with its result where the MLP
// has it.
ops::Activation activation_over(Case& c, ops::Nonlinearity kind, const Tensor& both, int64_t parts);
// The backward of one such, in place, from `grad_out` and a saved input of this deviation.
ops::ActivationBackward activation_backward(Case& c, ops::Nonlinearity kind, const Tensor& grad_out,
                                            int64_t parts, float stddev = 1);

struct CaseFamily {
  std::string name;
  std::function<void(DType, Cases&)> add_cases;
};
const std::vector<CaseFamily>& case_families();
// Parts of those.
std::vector<CaseFamily> matmul_cases();
std::vector<CaseFamily> mixer_cases();
CaseFamily packed_matmuls();
// Too large for every back end to run, and meant for a GPU's tiles.
CaseFamily real_mlps();
CaseFamily decoding_matmuls();
CaseFamily real_packed_matmuls();

}  // namespace weft::test
