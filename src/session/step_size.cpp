#include "session/step_size.h"

#include <algorithm>
#include <bit>

#include "data/row_length.h"

namespace weft {
namespace {

constexpr int64_t kLeastExamples = 8;  // With fewer in a step, its gradient is noisy.
constexpr int64_t kMostEpochs = 3;

}  // namespace

int64_t choose_batch(const Dataset& data, bool seq_was_given, int64_t accum, int ranks) {
  int64_t full = kUsualBatch;
  if (!seq_was_given && data.kind() != DataKind::kStream) {
    full = std::max(kUsualBatch * kUsualRowLength / std::max(data.row_length(), kUsualRowLength),
                    ceil_div(kLeastExamples * data.rows(), data.examples() * accum * ranks));
  }
  const int64_t affordable = std::max<int64_t>(data.rows() / kEnoughSteps / accum / ranks, 1);
  return static_cast<int64_t>(
      std::min(std::bit_floor<uint64_t>(affordable), std::bit_ceil<uint64_t>(full)));
}

int64_t choose_epochs(const Dataset& data, int64_t step_rows) {
  if (data.kind() == DataKind::kStream) return 1;
  return std::min(kMostEpochs, ceil_div(kEnoughSteps, ceil_div(data.rows(), step_rows)));
}

}  // namespace weft
