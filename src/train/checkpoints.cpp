#include "train/checkpoints.h"

#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/json.h"
#include "core/log.h"
#include "formats/checksum.h"
#include "formats/safetensors.h"
#include "ops/host_backend.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

constexpr char kManifest[] = "checkpoint.json";
constexpr std::pair<std::string_view, Tensor Bucket::*> kKinds[] = {
    {"master", &Bucket::master}, {"mean", &Bucket::mean}, {"variance", &Bucket::variance}};
constexpr std::pair<const char*, int64_t RunState::*> kCounters[] = {
    {"step", &RunState::step},
    {"updates", &RunState::updates},
    {"position", &RunState::position},
    {"tokens", &RunState::tokens},
    {"best_step", &RunState::best_step},
    {"evaluations_since_best", &RunState::evaluations_since_best}};

Path shard_path(const Path& folder, int64_t rank, std::string_view extension) {
  return folder / fmt::format("shard-{:05}.{}", rank, extension);
}

Path with_suffix(const Path& path, const char* suffix) { return path.string() + suffix; }

std::string checksum_of(const Json& value) {
  Checksum sum;
  sum.add(to_json_line(value));
  return hex(sum.value());
}

// The JSON files carry their own checksums.
void write_sealed(const Path& path, Json value) {
  value["checksum"] = checksum_of(value);
  write_file(path, to_json_line(value) + "\n");
}

Json read_sealed(const Path& path) {
  Json value = read_json_object(path);
  const Json stated = value["checksum"];
  value.erase("checksum");
  if (stated != checksum_of(value)) refuse("{} doesn't match its checksum.", path.string());
  return value;
}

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

// By way of another name, so that a half-removed checkpoint is never taken for a whole one.
void remove_checkpoint(const Path& path) {
  fs::remove_all(with_suffix(path, ".partial"));
  fs::rename(path, with_suffix(path, ".partial"));
  fs::remove_all(with_suffix(path, ".partial"));
}

// Also a barrier.
bool any_rank(Communicator& world, bool own) {
  double count = own ? 1 : 0;
  world.sum_on_host({&count, 1});
  return count > 0;
}

Tensor require_finite(Tensor values) {
  const std::span all(values.data<float>(), values.size());
  if (!std::ranges::all_of(all, [](float value) { return std::isfinite(value); })) {
    fail("the weights have overflowed, so no checkpoint was made of them. Lower --lr.");
  }
  return values;
}

}  // namespace

Checkpoints::Checkpoints(Path folder, Backend& backend, const Groups& groups, int64_t keep)
    : folder_(std::move(folder)), backend_(backend), groups_(groups), keep_(keep) {}

bool Checkpoints::exist_in(const Path& folder) { return !steps_in(folder).empty(); }

void Checkpoints::remove_from(const Path& folder) {
  for (const int64_t step : steps_in(folder)) remove_checkpoint(folder / folder_name(step));
  remove_leftovers(folder, ".partial");
  remove_leftovers(folder, ".damaged");
  std::error_code not_empty;
  if (fs::is_directory(fs::symlink_status(folder))) fs::remove(folder, not_empty);
}

Path Checkpoints::path_of(int64_t step) const { return folder_ / folder_name(step); }

// The ranks share out the shards to check.
std::optional<RunState> Checkpoints::verify(int64_t step) const {
  const Path path = path_of(step);
  if (!any_rank(groups_.world, fs::exists(path))) return {};
  Json manifest;
  bool damaged = false;
  try {
    manifest = read_sealed(path / kManifest);
    const int64_t shards = manifest["version"] == kVersion ? manifest["shards"].get<int64_t>() : 0;
    for (int64_t i = groups_.world.rank(); i < shards; i += groups_.world.size()) {
      const Path data = shard_path(path, i, "safetensors");
      if (read_sealed(shard_path(path, i, "json"))["data_checksum"] != hex(checksum_file(data))) {
        refuse("{} doesn't match its checksum.", data.string());
      }
    }
  } catch (const InputError& error) {
    note("warning: the checkpoint of step {} is damaged, and is set aside: {}", step, error.what());
    damaged = true;
  }
  if (any_rank(groups_.world, damaged)) {
    if (!damaged)
      note("warning: a shard of the checkpoint of step {} is damaged, so it is set aside.", step);
    if (groups_.world.rank() == 0) {
      fs::remove_all(with_suffix(path, ".damaged"));
      fs::rename(path, with_suffix(path, ".damaged"));
    }
    return {};
  }
  if (manifest["version"] != kVersion) {
    refuse("{} is of format version {}, and this weft reads version {}. Use a newer weft.",
           path.string(), to_json_line(manifest["version"]), kVersion);
  }
  RunState state{.best_loss = manifest["best_loss"],
                 .validation = manifest.value("validation", ""),
                 .job = manifest["job"]};
  for (const auto& [name, field] : kCounters) state.*field = manifest[name];
  return state;
}

std::optional<RunState> Checkpoints::find_newest() {
  for (const int64_t step : steps_in(folder_)) {
    if (std::optional<RunState> state = verify(step)) return state;
  }
  return {};
}

RegionSource Checkpoints::read(int64_t step, std::string_view kind) const {
  const Path path = path_of(step);
  const int64_t shards = read_sealed(path / kManifest)["shards"];
  RegionSource source;
  for (int64_t i = 0; i < shards; ++i) {
    const TensorMap stored = read_safetensors(shard_path(path, i, "safetensors"));
    const Json index = read_sealed(shard_path(path, i, "json"));
    for (const Json& entry : index["regions"]) {
      const Region region{entry["name"], entry["row"], entry["col"], entry["rows"], entry["cols"]};
      Tensor values = stored.at(fmt::format("{}.{}", entry["bucket"].get<int64_t>(), kind))
                          .tensor()
                          .slice_cols(entry["offset"], region.size())
                          .reshape(region.rows, region.cols);
      source.add(region, [values] { return values; });
    }
  }
  return source;
}

RegionSource Checkpoints::weights(int64_t step) const { return read(step, kKinds[0].first); }

void Checkpoints::restore(int64_t step, ParameterStore& store) const {
  for (const auto& [kind, state] : kKinds) store.load(read(step, kind), state);
}

void Checkpoints::save(ParameterStore& store, const RunState& state, int64_t protected_step) {
  commit();
  const Path partial = with_suffix(path_of(state.step), ".partial");
  if (groups_.world.rank() == 0) {
    make_folder(folder_);
    remove_leftovers(folder_, ".partial");
    make_folder(partial);
  }
  any_rank(groups_.world, false);

  Json regions = Json::array();
  std::vector<std::pair<std::string, Tensor>> shards;
  int64_t bytes = 0;
  for (const Bucket& bucket : store.buckets()) {
    const size_t before = regions.size();
    const size_t number = shards.size() / std::size(kKinds);
    for (const auto& [region, offset, parameter, weight] : bucket.owned()) {
      if (bucket.frozen || !store.is_primary(bucket, parameter->spread)) continue;
      regions.push_back({{"name", region.name},
                         {"row", region.row},
                         {"col", region.col},
                         {"rows", region.rows},
                         {"cols", region.cols},
                         {"bucket", number},
                         {"offset", offset}});
    }
    if (regions.size() == before) continue;
    for (const auto& [kind, field] : kKinds) {
      bytes +=
          shards.emplace_back(fmt::format("{}.{}", number, kind), bucket.*field).second.bytes();
    }
  }

  // Up to eight ranks share a host, and each may take a copy.
  const bool in_background =
      2 * bytes * std::min(groups_.world.size(), 8) < available_host_memory();
  std::vector<TensorToWrite> tensors;
  tensors.reserve(shards.size());
  for (const auto& [name, shard] : shards) {
    tensors.push_back(
        {name,
         DType::kF32,
         {shard.cols},
         [this, in_background, values = in_background ? backend_.to_host(shard) : shard] {
           return require_finite(in_background ? values : backend_.to_host(values));
         }});
  }
  auto write = [partial, rank = groups_.world.rank(), all = std::move(tensors),
                index = std::move(regions)]() mutable {
    const uint64_t checksum =
        write_safetensors(shard_path(partial, rank, "safetensors"), std::exchange(all, {}));
    write_sealed(shard_path(partial, rank, "json"),
                 {{"data_checksum", hex(checksum)}, {"regions", index}});
  };
  pending_ = {
      state, protected_step,
      std::async(in_background ? std::launch::async : std::launch::deferred, std::move(write))};
  if (!in_background) pending_->written.wait();
}

void Checkpoints::commit_if_ready() {
  if (!pending_) return;
  const bool writing =
      pending_->written.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  if (!any_rank(groups_.world, writing)) commit();
}

void Checkpoints::commit() {
  if (!pending_) return;
  Pending done = std::move(*pending_);
  pending_.reset();
  done.written.get();
  any_rank(groups_.world, false);
  if (groups_.world.rank() == 0) {
    const Path path = path_of(done.state.step);
    Json manifest = {{"version", kVersion},
                     {"shards", groups_.world.size()},
                     {"layout", groups_.place.layout.text()},
                     {"best_loss", done.state.best_loss},
                     {"validation", done.state.validation},
                     {"job", done.state.job}};
    for (const auto& [name, field] : kCounters) manifest[name] = done.state.*field;
    write_sealed(with_suffix(path, ".partial") / kManifest, manifest);
    rename_durably(with_suffix(path, ".partial"), path);
    const std::vector<int64_t> steps = steps_in(folder_);
    for (int64_t i = std::max<int64_t>(keep_, 1); i < std::ssize(steps); ++i) {
      if (steps[i] != done.protected_step) remove_checkpoint(path_of(steps[i]));
    }
  }
  any_rank(groups_.world, false);
}

}  // namespace weft
