#include "session/disk_space.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/units.h"
#include "session/run_folder.h"

namespace weft {
namespace {

// What a run has yet to write.
struct DiskNeed {
  int64_t checkpoint = 0, model = 0;           // The bytes of one checkpoint, and of the model.
  int64_t shards = 1;                          // The most files that a checkpoint is divided among.
  int64_t held = 0, to_save = 0, to_keep = 0;  // Numbers of checkpoints.
  // An earlier run's checkpoints, which are removed once this run has its first.
  std::vector<Path> replaced;
};

dev_t disk_of(const Path& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? status.st_dev : 0;
}

int64_t bytes_under(const std::vector<Path>& folders) {
  int64_t bytes = 0;
  for (const Path& folder : folders) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder))
      bytes += entry.is_regular_file() ? static_cast<int64_t>(entry.file_size()) : 0;
  }
  return bytes;
}

// The master weights and the optimizer's moments, on all ranks together.
int64_t state_bytes(const TrainerSettings& settings) {
  const Decoder whole(settings.model, settings.lora, {}, true);
  int64_t bytes = 0;
  for (const Unit& unit : whole.units()) {
    for (const Parameter& parameter : unit.parameters) {
      if (parameter.frozen) continue;
      bytes += parameter.size() * size_of(DType::kF32);
      for (const StateTensor& each : tensors_of(moments_of(settings.optimizer.kind, parameter)))
        bytes += ceil_div(parameter.size(), each.values_each) * size_of(each.dtype);
    }
  }
  return bytes;
}

void require_free(const Path& folder, int64_t bytes) {
  std::error_code unknown;
  const std::filesystem::space_info space = std::filesystem::space(folder, unknown);
  // Some object stores give no size at all.
  if (unknown || space.capacity == 0 || std::cmp_greater_equal(space.available, bytes)) return;
  refuse(
      "{} has {} free, and this run's checkpoints and model need {}. Free some space, lower "
      "--keep, or choose another --out.",
      folder.string(), format_bytes(static_cast<int64_t>(space.available)), format_bytes(bytes));
}

void require_room(const Path& out, const Path& checkpoints, const DiskNeed& need) {
  // A checkpoint is removed only once its successor is complete.
  const int64_t at_most = std::min(need.held + need.to_save, need.to_keep + 1) - need.held;
  const int64_t at_end = std::min(need.held + need.to_save, need.to_keep) - need.held;
  const int64_t freed = bytes_under(need.replaced);
  const int64_t for_checkpoints =
      std::max(at_most * need.checkpoint - freed, need.to_save > 0 ? need.checkpoint : 0);
  if (std::filesystem::exists(checkpoints) && disk_of(checkpoints) != disk_of(out)) {
    require_free(checkpoints, for_checkpoints);
    require_free(out, need.model);
  } else {
    require_free(out, std::max(for_checkpoints, at_end * need.checkpoint - freed + need.model));
  }

  rlimit limit{};
  if (need.held > 0 || getrlimit(RLIMIT_FSIZE, &limit) != 0 ||
      std::cmp_greater_equal(limit.rlim_cur, need.checkpoint / need.shards))
    return;
  refuse(
      "a checkpoint needs a file of {}, and this process has space for {} in one. Raise ulimit -f.",
      format_bytes(need.checkpoint / need.shards),
      format_bytes(static_cast<int64_t>(limit.rlim_cur)));
}

}  // namespace

void require_disk_space(const JobConfig& config, const RunPlan& plan, int64_t step,
                        const Checkpoints& checkpoints, const Weights& weights,
                        const ModelFiles& files) {
  const bool is_adapter = plan.trainer.lora.rank > 0;
  const int64_t trained = count_parameters(plan.trainer, is_adapter);
  DiskNeed need{.checkpoint = state_bytes(plan.trainer),
                .model = trained * (is_adapter ? 4 : size_of(storage_type(plan.trainer.dtype))),
                .shards = weights.groups().world.size(),
                .to_keep = std::max<int64_t>(config.checkpoints.keep, 1)};
  if (!is_adapter) {
    for (const TensorToWrite& carried :
         files.inheritance.tensors_to_write(storage_type(plan.trainer.dtype))) {
      need.checkpoint += carried.bytes;
      need.model += carried.bytes;
    }
  }
  const int64_t last = plan.rate.steps, every = config.checkpoints.every;
  if (step < last) need.to_save = 1 + (every > 0 ? (last - 1) / every - step / every : 0);
  for (const int64_t saved : checkpoints.steps()) {
    if (step > 0) {
      ++need.held;
    } else {
      need.replaced.push_back(checkpoints.path_of(saved));
    }
  }
  require_room(config.out, Path(config.out) / RunFolder::kCheckpoints, need);
}

}  // namespace weft
