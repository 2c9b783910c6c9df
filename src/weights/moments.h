#pragma once

// What an optimizer keeps beside the master weights, and its names in buckets and checkpoints.

#include "ops/codebook.h"

namespace weft {

enum class Moments : uint8_t {
  kNone,
  kFp32,      // AdamW's mean and variance.
  kEightBit,  // The same, each as codes and scales.
  kMomentum,  // Muon's.
};

inline constexpr char kMean[] = "mean", kVariance[] = "variance", kMomentum[] = "momentum";

inline std::string codes_of(std::string_view moment) { return std::string(moment) + "_codes"; }
inline std::string scales_for(std::string_view moment) { return std::string(moment) + "_scales"; }
inline const ops::Codebook& codebook_of(std::string_view moment) {
  return moment == kMean ? ops::Codebook::of_means() : ops::Codebook::of_variances();
}

// One row of four-byte elements, each of which serves `values_each` values.
struct StateTensor {
  std::string name;
  DType dtype = DType::kF32;
  int64_t values_each = 1;
};

inline std::vector<StateTensor> tensors_of(Moments moments) {
  if (moments == Moments::kNone) return {};
  if (moments == Moments::kFp32) return {{kMean}, {kVariance}};
  if (moments == Moments::kMomentum) return {{kMomentum}};
  return {{codes_of(kMean), DType::kI32, 4},
          {scales_for(kMean), DType::kF32, ops::Codebook::kBlock},
          {codes_of(kVariance), DType::kI32, 4},
          {scales_for(kVariance), DType::kF32, ops::Codebook::kBlock}};
}

}  // namespace weft
