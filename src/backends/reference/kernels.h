#pragma once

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

void execute(const ops::Fill& op);
void execute(const ops::FillNormal& op);
void execute(const ops::Copy& op);
void execute(const ops::GatherRows& op);
void execute(const ops::ScatterRows& op);
void execute(const ops::ColumnSum& op);
void execute(const ops::Sum& op);
void execute(const ops::Matmul& op);
void execute(const ops::Norm& op);
void execute(const ops::NormBackward& op);
void execute(const ops::Activation& op);
void execute(const ops::ActivationBackward& op);
void execute(const ops::Rope& op);
void execute(const ops::RopeBackward& op);
void execute(const ops::Attention& op);
void execute(const ops::AttentionBackward& op);
void execute(const ops::CachedAttention& op);
void execute(const ops::Route& op);
void execute(const ops::RouteBackward& op);
void execute(const ops::Combine& op);
void execute(const ops::CombineBackward& op);
void execute(const ops::ShardLoss& op);
void execute(const ops::CrossEntropy& op);
void execute(const ops::Preference& op);
void execute(const ops::Sample& op);
void execute(const ops::AdamW& op);
void execute(const ops::FusedMatmul& op);
void execute(const ops::Quantize& op);

}  // namespace weft::reference
