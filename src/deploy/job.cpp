#include "deploy/job.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "formats/checksum.h"

namespace weft::deploy {
namespace {

bool is_plain(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9');
}

// Whether a variable looks like a secret: by its name, or because its value is a hub token or a URL
// with a password.
bool is_secret(std::string name, std::string_view value) {
  for (char& letter : name) letter = static_cast<char>(std::toupper(letter));
  const auto ends_it = [&](std::string_view word) { return ("_" + name).ends_with(word); };
  const bool by_name = std::ranges::any_of(
      std::array{"TOKEN", "SECRET", "PASSWORD", "PASSWD", "_PASS", "_KEY", "APIKEY"}, ends_it);
  const size_t scheme = value.find("://"), at = value.rfind('@');
  const bool has_login = scheme != value.npos && at != value.npos && at > scheme;
  const bool hub_token = value.starts_with("hf_") && value.size() > 30;
  return (by_name && !value.empty() && name != "HF_HUB_DISABLE_IMPLICIT_TOKEN") || has_login ||
         hub_token;
}

}  // namespace

void refuse_device(std::string_view name) {
  refuse(
      "weft has no back end for {}: it trains on NVIDIA GPUs (cuda), Intel GPUs (sycl) and cpu. "
      "`weft plan --machine` can still predict a job on other hardware, such as gaudi3.",
      name);
}

std::string ClusterJob::summary() const {
  const auto count = [](int64_t number, std::string_view thing) {
    return fmt::format("{} {}{}", number, thing, number == 1 ? "" : "s");
  };
  return fmt::format(
      "{} of {} on {}, with {} and {} GiB of memory a node.{}", count(nodes, "node"),
      count(ranks, "rank"), device, count(cpus, "core"), memory_gib,
      rank_gib ? fmt::format(" A rank needs {:.1f} GiB of its device.", *rank_gib) : "");
}

std::string choose_device(std::string_view device, std::string_view resource, bool wants_gpus) {
  const std::string_view kind = device.substr(0, device.find(':'));
  if (kind != "auto" && kind != "cuda" && kind != "sycl" && kind != "cpu") refuse_device(device);
  if (kind != device) refuse("--device {}: ranks take a node's GPUs in turn. Drop the :N.", device);
  if (resource.empty()) return std::string(kind != "auto" ? kind : wants_gpus ? "cuda" : "cpu");

  const std::string_view vendor = resource.substr(0, resource.find('/'));
  if (vendor != "nvidia.com" && vendor != "gpu.intel.com") refuse_device(resource);
  const char* served = vendor == "nvidia.com" ? "cuda" : "sycl";
  if (kind != "auto" && kind != served) {
    refuse("--gpu-resource {} is for --device {}, not {}. Leave one out.", resource, served, kind);
  }
  return served;
}

std::string name_for(const Path& out) {
  constexpr size_t kLongest = 40, kMarkSize = 5;
  const std::string folder = (out / "").lexically_normal().parent_path().filename();
  std::string name = "weft-";
  for (const unsigned char byte : folder) {
    const char letter = static_cast<char>(std::tolower(byte));
    if (is_plain(letter) || name.back() != '-') name += is_plain(letter) ? letter : '-';
  }
  const auto cut_to = [&](size_t size) {
    return name.substr(0, name.find_last_not_of('-', size - 1) + 1);
  };
  const auto is_ascii = [](unsigned char byte) { return byte < 128; };
  if (name.size() <= kLongest && std::ranges::all_of(folder, is_ascii)) return cut_to(kLongest);
  Checksum mark;  // The part that was dropped may be all that tells two runs apart.
  mark.add(folder);
  return fmt::format("{}-{:04x}", cut_to(kLongest - kMarkSize), mark.value() & 0xffff);
}

void require_name(std::string_view option, std::string_view value, std::string_view marks,
                  size_t most) {
  const auto fits = [&](char c) { return is_plain(c) || marks.find(c) != std::string::npos; };
  if (!value.empty() && value.size() <= most && std::ranges::all_of(value, fits) &&
      is_plain(value.front()) && is_plain(value.back()))
    return;
  refuse("{} {:?}: use 1 to {} lower-case letters and digits, with any of `{}` between them.",
         option, value, most, marks);
}

void require_label(std::string_view option, std::string_view value) {
  const auto is_edge = [](unsigned char c) { return std::isalnum(c) != 0; };
  const auto fits = [&](char c) { return is_edge(c) || c == '-' || c == '_' || c == '.'; };
  if (!value.empty() && value.size() <= 63 && std::ranges::all_of(value, fits) &&
      is_edge(value.front()) && is_edge(value.back()))
    return;
  refuse("{} {:?}: use 1 to 63 letters and digits, with any of `-_.` between them.", option, value);
}

void require_label_key(std::string_view option, std::string_view key) {
  const size_t slash = key.find('/');
  if (slash != std::string::npos) require_name(option, key.substr(0, slash), "-.", 253);
  require_label(option, key.substr(slash + 1));
}

void require_word(std::string_view option, std::string_view value) {
  const auto fits = [](char c) { return c > ' ' && c < 127 && c != '"' && c != '\'' && c != '\\'; };
  if (!value.empty() && std::ranges::all_of(value, fits)) return;
  refuse("{} {:?}: give one word of ASCII, without spaces or quotes.", option, value);
}

Pairs split_pairs(std::string_view option, const Words& words) {
  Pairs pairs;
  for (const std::string& word : words) {
    const size_t sign = word.find('=');
    if (sign == 0 || sign == std::string::npos) refuse("{} {:?}: write NAME=VALUE.", option, word);
    pairs.emplace_back(word.substr(0, sign), word.substr(sign + 1));
  }
  return pairs;
}

void set_variables(ClusterJob& job, const Words& words) {
  for (const std::string& word : words) {
    const size_t sign = word.find('=');
    const std::string name = word.substr(0, sign);
    const auto fits = [](unsigned char c) { return std::isalnum(c) || c == '_'; };
    if (is_secret("", name)) refuse("--env takes a variable's name first, and got a secret.");
    if (name.empty() || !std::ranges::all_of(name, fits) || std::isdigit(name.front()))
      refuse("--env {:?}: a variable's name is letters, digits and _.", name);
    if (sign == std::string::npos) {
      job.secrets.push_back(name);
    } else if (is_secret(name, word.substr(sign + 1))) {
      refuse(
          "--env {0}=... would write a secret into the job's file. Pass --env {0} alone: pods then "
          "take it from the Secret that --secret names, and Slurm from the shell that runs sbatch.",
          name);
    } else {
      job.environment.emplace_back(name, word.substr(sign + 1));
    }
  }
}

}  // namespace weft::deploy
