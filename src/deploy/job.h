#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/files.h"

namespace weft::deploy {

using Words = std::vector<std::string>;
using Pairs = std::vector<std::pair<std::string, std::string>>;

// A job, as any scheduler needs to know it. Amounts are for one node.
struct ClusterJob {
  std::string name, image;
  Words arguments;        // Weft's arguments: a command and its options.
  bool has_ranks = true;  // Otherwise the command runs once on each node.
  bool trains = true;     // So it saves when it is told to stop, and resumes.
  std::string device;     // "cuda", "sycl" or "cpu".
  int64_t nodes = 1, ranks = 1, cpus = 1;
  int64_t memory_gib = 0;
  std::optional<double> rank_gib;  // On each rank's device, by the memory plan.
  Pairs environment;
  Words secrets;  // Variables whose values come from the cluster, and are never written to a file.
  int64_t grace = 300;  // Seconds in which to finish a step and save.
  int64_t restarts = 20;

  Path out;                  // Empty if it writes nothing.
  std::vector<Path> inputs;  // The data first.
  std::vector<Path> traces;  // What it writes outside `out`.

  int64_t gpus() const { return device == "cpu" ? 0 : ranks; }
  int64_t cpus_per_rank() const { return std::max<int64_t>(1, cpus / ranks); }
  // "2 nodes, each with 8 ranks on cuda, ..."
  std::string summary() const;
};

// For hardware that weft has no back end for.
[[noreturn]] void refuse_device(std::string_view name);

// The kind of device that `device` (as --device takes it) and a Kubernetes `resource` (perhaps
// empty) agree on.
std::string choose_device(std::string_view device, std::string_view resource, bool wants_gpus);

// A name that Kubernetes and Slurm both take, made from a run's folder.
std::string name_for(const Path& out);

// Refuses `value` unless it is 1 to `most` of the lower-case letters, digits and `marks`, and
// begins and ends without a mark.
void require_name(std::string_view option, std::string_view value, std::string_view marks,
                  size_t most);
// These refuse an invalid Kubernetes label value, and an invalid label key or resource name.
void require_label(std::string_view option, std::string_view value);
void require_label_key(std::string_view option, std::string_view key);
// Refuses `value` unless it is visible ASCII without quotes, as an image or a partition is.
void require_word(std::string_view option, std::string_view value);

// Each of `words` is NAME=VALUE.
Pairs split_pairs(std::string_view option, const Words& words);
// Takes the NAME=VALUE and NAME words of --env. Refuses a value that is a secret.
void set_variables(ClusterJob& job, const Words& words);

}  // namespace weft::deploy
