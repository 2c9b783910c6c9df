#include "report/report.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "report/lines.h"
#include "report/series.h"
#include "session/run_folder.h"

namespace weft::report {
namespace {

namespace fs = std::filesystem;

constexpr char kPlanFile[] = "plan.json";
constexpr char kSamplesFile[] = "samples.jsonl";
constexpr size_t kMostSamples = 50;  // The last ones.

constexpr std::string_view kPage =
#include "page.inc"
    ;

// What the page relies on in each file, by example. A key that ends in ? may be missing or null,
// and * stands for every key.
constexpr std::string_view kRunShape = R"({"version": 1, "steps": 0})";
constexpr std::string_view kSampleShape = R"({"text": "", "prompt?": "", "step?": 0})";
constexpr std::string_view kEvalSampleShape = R"({
  "version": 1, "step": 0, "kept": true, "where": "", "prompt": "", "expected?": "",
  "completion": "", "stop": "", "scores": {}})";
constexpr std::string_view kRolloutShape = R"({
  "version": 1, "step": 0, "prompt": "", "expected?": "", "history?": [{}], "completion": "",
  "stop": "", "scores": {}, "reward?": 0, "advantage?": 0})";
constexpr std::string_view kProfileShape = R"({
  "version": 1, "device": "", "precision": "", "phase": "", "flops_per_s": 0, "bytes_per_s": 0,
  "operations": [{"name": "", "calls": 0, "seconds": 0, "flops": 0, "bytes": 0,
                  "flops_per_s?": 0}]})";
constexpr std::string_view kPlanShape = R"({
  "version": 1, "model": "", "seq": 0, "global_batch": 0,
  "machine": {"name": "", "device": "", "devices": 0, "nodes": 0, "sockets_per_node": 0,
              "devices_per_node": 0, "memory_gib": 0, "wiring": "", "rails": 0,
              "peer?": {"bytes_per_s": 0}, "pci?": {"bytes_per_s": 0},
              "nic?": {"bytes_per_s": 0, "count": 0},
              "tiers": [{"devices": 0, "oversubscription": 0}]},
  "plans": [{"layout": "", "batch": 0, "accum": 0, "recompute": "", "step_s": 0, "peak_gib": 0,
             "fits": true, "tokens_per_s": 0, "utilization?": 0, "total_s?": 0, "cost?": 0,
             "command?": "", "time_s": {"*": 0}, "memory_gib": {"*": 0}}],
  "passes": [{"stage": 0, "backward": true, "micro_batch": 0, "chunk": 0, "start_s": 0,
              "end_s": 0}]})";

void require_shape(const Json& value, const Json& shape, const std::string& source,
                   const std::string& place) {
  if (std::string_view(value.type_name()) != shape.type_name()) {
    refuse("{}: {} should be a JSON {}. Write the file again.", source,
           place.empty() ? "it" : place, shape.type_name());
  }
  const bool for_all = shape.is_array() || shape.contains("*");
  if (!shape.is_structured()) return;
  for (const auto& [key, part] : (for_all ? value : shape).items()) {
    const std::string name = key.substr(0, key.find('?'));
    const std::string inner = fmt::format("{}/{}", place, name);
    if (for_all) {
      require_shape(part, shape.front(), source, inner);
    } else if (const Json found = value.value(name, Json()); name == key || !found.is_null()) {
      require_shape(found, part, source, inner);
    }
  }
}

// Null if there is no such file.
Json read_shaped(const Path& path, std::string_view example) {
  if (!fs::exists(path)) return {};
  const Json shape = Json::parse(example);
  Json value = read_json_object(path);
  if (value["version"].is_number() && value["version"] > shape["version"])
    refuse("{} is of version {}. Use a newer weft.", path.string(), value["version"].dump());
  require_shape(value, shape, path.string(), "");
  return value;
}

Json read_samples(const Path& path) {
  Json samples = Json::array();
  if (!fs::exists(path)) return samples;
  const Json shape = Json::parse(kSampleShape);
  read_lines(path, [&](Json sample) {
    require_shape(sample, shape, "the sample", "");
    sample.erase("ids");
    samples.push_back(std::move(sample));
    if (samples.size() > kMostSamples) samples.erase(0);
  });
  return samples;
}

// The replies of the first step that has any, and of the last whose model the run would write.
Json read_replies(const Path& path, std::string_view example) {
  Json before = Json::array(), after = Json::array();
  const Json shape = Json::parse(example);
  const auto take = [&](Json sample) {
    if (sample.is_object() && sample["version"].is_number() && sample["version"] > shape["version"])
      refuse("it is of version {}. Use a newer weft.", sample["version"].dump());
    require_shape(sample, shape, "the sample", "");
    const bool is_first = before.empty() || sample["step"] == before[0]["step"];
    if (!is_first && sample.value("kept", Json()) == false) return;
    Json& list = is_first ? before : after;
    if (!list.empty() && list[0]["step"] != sample["step"]) list.clear();
    if (list.size() < kMostSamples) list.push_back(std::move(sample));
  };
  if (fs::exists(path)) read_lines(path, take);
  return {{"before", before}, {"after", after}};
}

Json read_run(const Path& folder) {
  Json run = read_metrics(folder / RunFolder::kMetrics);
  run["settings"] = read_shaped(folder / RunFolder::kSettings, kRunShape);
  run["profile"] = read_shaped(folder / RunFolder::kProfile, kProfileShape);
  run["samples"] = read_samples(folder / kSamplesFile);
  run["replies"] = read_replies(folder / RunFolder::kEvalSamples, kEvalSampleShape);
  run["rollouts"] = read_replies(folder / RunFolder::kRollouts, kRolloutShape);
  return run;
}

// The folder's name, with as many parent folders as it takes to tell it from the others.
std::string label_of(const Path& folder, const std::vector<Path>& all) {
  Path label;
  for (auto part = folder.end(); part != folder.begin();) {
    label = label.empty() ? *--part : *--part / label;
    const auto is_twin = [&](const Path& other) {
      return other != folder && other.string().ends_with("/" + label.string());
    };
    if (std::ranges::none_of(all, is_twin)) break;
  }
  return label;
}

}  // namespace

Json gather(const std::vector<std::string>& folders) {
  if (folders.size() > kMostFolders)
    refuse("a report takes at most {} folders, not {}. Make several.", kMostFolders,
           folders.size());
  std::vector<Path> paths;
  for (const Path given : folders) {
    const bool is_file = given.filename() == RunFolder::kMetrics || given.filename() == kPlanFile;
    const Path folder = (fs::current_path() / given / (is_file ? "../" : "")).lexically_normal();
    if (!fs::exists(folder / RunFolder::kMetrics) && !fs::exists(folder / kPlanFile)) {
      refuse("{} has no {} or {}. Give the --out folder of weft train, plan or simulate.",
             given.string(), RunFolder::kMetrics, kPlanFile);
    }
    if (std::ranges::count(paths, folder.parent_path()) == 0) paths.push_back(folder.parent_path());
  }

  Json all = {{"runs", Json::array()}, {"plans", Json::array()}};
  for (const Path& folder : paths) {
    const std::string name = label_of(folder, paths);
    if (fs::exists(folder / RunFolder::kMetrics))
      all["runs"].emplace_back(read_run(folder))["name"] = name;
    if (fs::exists(folder / kPlanFile))
      all["plans"].emplace_back(read_shaped(folder / kPlanFile, kPlanShape))["name"] = name;
  }
  return all;
}

std::string make_page(const Json& gathered) {
  constexpr std::string_view kSlot = "THE_DATA";
  std::string data;  // Nothing in it may look like markup, or it could end its <script>.
  for (const char letter : to_json_line(gathered))
    data += letter == '<' ? "\\u003c" : std::string_view(&letter, 1);
  return std::string(kPage).replace(kPage.find(kSlot), kSlot.size(), data);
}

std::string_view page_opening() { return kPage.substr(0, kPage.find("</title>")); }

}  // namespace weft::report
