#include "session/step_size.h"

#include <algorithm>
#include <bit>

#include "data/row_length.h"
#include "train/agreement.h"

namespace weft {
namespace {

constexpr int64_t kLeastExamples = 8;  // With fewer in a step, its gradient is noisy.
constexpr int64_t kMostEpochs = 3;
// A larger micro-batch takes more memory and is no faster.
constexpr int64_t kAmpleTokens = 8192;
// Libraries take a little memory that the plan doesn't count.
constexpr double kUsableMemory = 0.97;

int64_t largest_micro_batch(const TrainerSettings& settings, const Layout& layout) {
  // A mixture's balance loss costs a second forward pass under accumulation.
  if (settings.model.sparse_layers() > 0 && layout.pp == 1) return settings.batch;
  // A pipeline is busy only with as many micro-batches as it has stages.
  return std::min(kAmpleTokens / settings.row_tokens, settings.batch / layout.pp);
}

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

void fit_to_memory(TrainerSettings& settings, const StepOptions& given, const Groups& groups,
                   const DeviceInfo& device, std::optional<int64_t> most_rows) {
  const int64_t rows = settings.batch, accum = settings.accum;
  std::vector<int64_t> batches = {rows};
  if (!given.batch) {
    const int64_t most =
        most_rows.value_or(given.accum ? rows : largest_micro_batch(settings, groups.place.layout));
    batches.clear();
    for (int64_t batch = std::clamp<int64_t>(most, 1, rows); batch > 0; --batch) {
      if (rows % batch == 0) batches.push_back(batch);
    }
  }
  std::vector<Recompute> kinds = {Recompute::kNone, Recompute::kSelective, Recompute::kFull};
  if (given.recompute || !settings.learns) kinds = {settings.recompute};

  // A smaller micro-batch costs less speed than running layers twice.
  for (const Recompute recompute : kinds) {
    for (const int64_t batch : batches) {
      settings.recompute = recompute;
      settings.batch = batch;
      settings.accum = given.accum ? accum : accum * rows / batch;
      if (recompute == kinds.back() && batch == batches.back()) return;
      const bool too_large =
          settings.capacity() > kMostMicroBatchTokens ||
          static_cast<double>(plan_memory(settings, groups.place, device).total()) >
              kUsableMemory * static_cast<double>(device.memory);
      if (!any_rank(groups.world, too_large)) return;
    }
  }
}

}  // namespace weft
