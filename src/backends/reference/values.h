#pragma once

// Reading and writing any tensor in double.

#include <vector>

#include "ops/gemm.h"
#include "ops/op.h"

namespace weft::reference {

using Vector = std::vector<double>;

double get(const Tensor& tensor, int64_t row, int64_t col);
void put(const Tensor& tensor, int64_t row, int64_t col, double value, bool accumulate = false);
inline int32_t& index_at(const Tensor& tensor, int64_t row, int64_t col) {
  return tensor.row<int32_t>(row)[col];
}

// A whole row, or `count` values of it.
Vector get_row(const Tensor& tensor, int64_t row);
Vector get_row(const Tensor& tensor, int64_t row, int64_t first, int64_t count);
void put_row(const Tensor& tensor, int64_t row, const Vector& values, int64_t first = 0);
// Adds a vector to a [1, n] tensor, if that is present.
void add_to(const Tensor& tensor, const Vector& values);

double dot(const Vector& a, const Vector& b);
// Replaces scores by their softmax, and returns the log of the sum of their exponentials.
double softmax(Vector& scores);

void multiply(const ops::Gemm& gemm);

}  // namespace weft::reference
