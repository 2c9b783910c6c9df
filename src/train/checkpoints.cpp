#include "train/checkpoints.h"

#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/host_memory.h"
#include "core/log.h"
#include "formats/checksum.h"
#include "formats/safetensors.h"
#include "pretrained/checkpoint_files.h"
#include "train/agreement.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

Path with_suffix(const Path& path, const char* suffix) { return path.string() + suffix; }

std::string folder_name(int64_t step) { return fmt::format("step-{:08}", step); }

// Of the folders that weft named, with that extension, newest first. Anything else is the user's.
std::vector<int64_t> steps_in(const Path& folder, std::string_view extension = "") {
  std::vector<int64_t> steps;
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(folder, missing)) {
    const std::string name = entry.path().filename();
    int64_t step = 0;
    if (name.starts_with("step-"))
      std::from_chars(name.data() + 5, name.data() + name.size(), step);
    if (step > 0 && name == folder_name(step).append(extension)) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

void remove_leftovers(const Path& folder, const char* extension) {
  for (const int64_t step : steps_in(folder, extension))
    fs::remove_all(with_suffix(folder / folder_name(step), extension));
}

void set_aside(const Path& path, const char* suffix) {
  fs::remove_all(with_suffix(path, suffix));
  fs::rename(path, with_suffix(path, suffix));
}

// By way of another name, so that a half-removed checkpoint is never taken for a whole one.
void remove_checkpoint(const Path& path) {
  set_aside(path, ".partial");
  fs::remove_all(with_suffix(path, ".partial"));
}

Tensor require_finite(Tensor values) {
  if (values.dtype != DType::kF32) return values;
  const std::span all(values.data<float>(), values.size());
  if (!std::ranges::all_of(all, [](float value) { return std::isfinite(value); })) {
    fail("the weights have overflowed, so no checkpoint was made of them. Lower --lr.");
  }
  return values;
}

}  // namespace

Checkpoints::Checkpoints(Path folder, Backend& backend, Communicator& world, int64_t keep)
    : folder_(std::move(folder)), backend_(backend), world_(world), keep_(keep) {}

bool Checkpoints::exist_in(const Path& folder) { return !steps_in(folder).empty(); }

void Checkpoints::set_aside_all(const Path& folder) {
  for (const int64_t step : steps_in(folder)) set_aside(folder / folder_name(step), ".replaced");
  remove_leftovers(folder, ".damaged");
}

void Checkpoints::remove_from(const Path& folder) {
  for (const int64_t step : steps_in(folder)) remove_checkpoint(folder / folder_name(step));
  remove_leftovers(folder, ".partial");
  remove_leftovers(folder, ".damaged");
  std::error_code not_empty;
  if (fs::is_directory(fs::symlink_status(folder))) fs::remove(folder, not_empty);
}

Path Checkpoints::path_of(int64_t step) const { return folder_ / folder_name(step); }

std::vector<int64_t> Checkpoints::steps() const { return steps_in(folder_); }

// The ranks share out the shards to check.
std::optional<RunState> Checkpoints::verify(int64_t step) {
  const Path path = path_of(step);
  if (!any_rank(world_, fs::exists(path))) return {};
  Json manifest;
  bool damaged = false;
  try {
    manifest = read_manifest(path);
    for (int64_t i = world_.rank(); i < manifest["shards"]; i += world_.size())
      verify_shard(path, i);
  } catch (const DamagedCheckpoint& error) {
    note("warning: the checkpoint of step {} is damaged: {}", step, error.what());
    damaged = true;
  }
  if (!any_rank(world_, damaged)) return from_manifest(manifest);
  if (!damaged) note("warning: a shard of the checkpoint of step {} is damaged.", step);
  damaged_.push_back(step);
  return {};
}

std::optional<RunState> Checkpoints::find_newest() {
  const std::vector<int64_t> found = steps();
  require_agreement(world_, {{"the checkpoints that it finds in --out",
                              fmt::format("{}", fmt::join(found, " "))}});
  for (const int64_t step : found) {
    if (std::optional<RunState> state = verify(step)) return state;
  }
  return {};
}

bool Checkpoints::has_damaged() const {
  return !damaged_.empty() || !steps_in(folder_, ".damaged").empty();
}

void Checkpoints::set_aside_damaged() {
  for (const int64_t step : std::exchange(damaged_, {})) {
    if (world_.rank() == 0 && fs::exists(path_of(step))) set_aside(path_of(step), ".damaged");
  }
}

void Checkpoints::restore(int64_t step, Weights& weights) const {
  const Path path = path_of(step);
  const bool had_muon = !read_checkpoint(path, kMomentum).names().empty();
  const bool has_muon = std::ranges::any_of(
      weights.buckets(), [](const Bucket& bucket) { return bucket.state.contains(kMomentum); });
  if (any_rank(world_, has_muon) != had_muon) {
    refuse(
        "{} holds {}'s state, which this optimizer can't go on from. Resume with --optimizer {}, "
        "or start another run with that folder as --model.",
        path.string(), had_muon ? "Muon" : "AdamW", had_muon ? "muon" : "adamw or adamw8");
  }
  for (const char* name : {kMean, kVariance, kMomentum})
    weights.load_moment(read_checkpoint(path, name), name);
  weights.load(read_checkpoint(path, kMasterWeights), kMasterWeights);
  weights.cast_master();
}

void Checkpoints::save(Weights& weights, Saving saving) {
  commit();
  const Path partial = with_suffix(path_of(saving.state.step), ".partial");
  if (world_.rank() == 0) {
    make_folder(folder_);
    remove_leftovers(folder_, ".partial");
    make_folder(partial);
  }
  any_rank(world_, false);

  Json regions = Json::array();
  std::vector<std::pair<std::string, Tensor>> shards;
  int64_t bytes = 0, number = 0;
  for (const Bucket& bucket : weights.buckets()) {
    for (const Bucket::Span& span : bucket.spans()) {
      if (bucket.frozen || !weights.is_primary(bucket, span.placement)) continue;
      for (const auto& [region, offset, parameter, weight] : bucket.owned(span)) {
        regions.push_back({{"name", region.name},
                           {"row", region.row},
                           {"col", region.col},
                           {"rows", region.rows},
                           {"cols", region.cols},
                           {"bucket", number},
                           {"offset", offset}});
      }
      for (const auto& [name, values] : bucket.state_of(span)) {
        shards.emplace_back(fmt::format("{}.{}", number, name), values);
        bytes += values.bytes();
      }
      ++number;
    }
  }

  // Up to eight ranks share a host, and each may take a copy.
  const bool in_background =
      saving.overlaps && 2 * bytes * std::min(world_.size(), 8) < available_host_memory();
  std::vector<TensorToWrite> tensors;
  tensors.reserve(shards.size());
  for (const auto& [name, shard] : shards) {
    tensors.push_back(
        {name,
         shard.dtype,
         {shard.cols},
         [this, in_background, values = in_background ? backend_.to_host(shard) : shard] {
           const bool on_host = in_background || backend_.info().uses_host_memory;
           return require_finite(on_host ? values : backend_.to_host(values));
         }});
  }
  auto write = [partial, rank = world_.rank(), all = std::move(tensors), index = std::move(regions),
                describe = saving.describe]() mutable {
    const uint64_t checksum =
        write_safetensors(shard_path(partial, rank, "safetensors"), std::exchange(all, {}));
    write_sealed(shard_path(partial, rank, "json"),
                 {{"data_checksum", hex(checksum)}, {"regions", index}});
    if (rank == 0) describe(partial / kDescriptionFolder);
  };
  pending_ = {
      std::move(saving),
      std::async(in_background ? std::launch::async : std::launch::deferred, std::move(write))};
  if (!in_background) pending_->written.wait();
}

void Checkpoints::commit_if_ready() {
  if (!pending_) return;
  const bool writing =
      pending_->written.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  if (!any_rank(world_, writing)) commit();
}

void Checkpoints::commit() {
  if (!pending_) return;
  Pending done = std::move(*pending_);
  pending_.reset();
  done.written.get();
  any_rank(world_, false);
  if (world_.rank() == 0) {
    const Path path = path_of(done.saving.state.step);
    Json manifest = {{"version", kCheckpointVersion},
                     {"shards", world_.size()},
                     {"layout", done.saving.layout.text()}};
    manifest.update(to_manifest(done.saving.state));
    write_sealed(with_suffix(path, ".partial") / kManifestFile, manifest);
    rename_durably(with_suffix(path, ".partial"), path);
    remove_leftovers(folder_, ".replaced");
    const std::vector<int64_t> all = steps();
    for (int64_t i = std::max<int64_t>(keep_, 1); i < std::ssize(all); ++i) {
      if (std::ranges::count(done.saving.protected_steps, all[i]) == 0)
        remove_checkpoint(path_of(all[i]));
    }
  }
  any_rank(world_, false);
}

}  // namespace weft
