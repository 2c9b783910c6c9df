#include "deploy/volumes.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/log.h"

namespace weft::deploy {
namespace {

// Absolute, without dots or a closing slash.
Path in_pod(const Path& path) { return (kWorkFolder / path / "").lexically_normal().parent_path(); }

bool lies_in(const Path& path, const Path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
         folder.end();
}

// A volume there would hide the image's own files, or the pod's scratch space.
bool is_taken(const Path& path) {
  constexpr const char* kImage[] = {"/bin", "/dev", "/etc", "/lib", "/proc", "/sys", "/usr"};
  return path == "/" || path == "/tmp" || path == "/opt" ||
         std::ranges::any_of(kImage, [&](const char* folder) { return lies_in(path, folder); });
}

const Volume* holder_of(const Path& path, const std::vector<Volume>& volumes) {
  const Volume* deepest = nullptr;
  for (const Volume& volume : volumes) {
    if (lies_in(path, volume.path) && (deepest == nullptr || lies_in(volume.path, deepest->path)))
      deepest = &volume;
  }
  return deepest;
}

Volume parse_volume(std::string_view text) {
  const size_t colon = text.find(':');
  const bool read_only = text.ends_with(":ro");
  if (colon == std::string::npos || !text.substr(colon + 1).starts_with('/'))
    refuse("--volume {:?}: write CLAIM:/PATH, with :ro after it for a read-only one.", text);
  require_name("--volume", text.substr(0, colon), "-.", 253);
  const Path path = in_pod(text.substr(colon + 1, text.size() - colon - (read_only ? 4 : 1)));
  if (is_taken(path)) refuse("--volume {:?} would hide the image's files. Try /data.", text);
  return {std::string(text.substr(0, colon)), path, read_only};
}

std::vector<Volume> implied_volumes(const ClusterJob& job) {
  // The folder above any wildcard.
  const auto folder_of = [](const Path& path) {
    const std::string text = in_pod(path);
    const Path folder = Path(text.substr(0, text.find_first_of("*?["))).parent_path();
    return lies_in(text, kWorkFolder) ? Path(kWorkFolder) : folder;
  };
  const Path out = is_taken(folder_of(job.out)) ? in_pod(job.out) : folder_of(job.out);
  std::vector<Volume> volumes;
  if (!job.out.empty() && !is_taken(out)) volumes.push_back({"weft-out", out});
  if (job.inputs.empty()) return volumes;
  const Path& first = job.inputs.front();
  const Path data =
      is_taken(folder_of(first)) && !first.has_extension() ? in_pod(first) : folder_of(first);
  if (!is_taken(data) && holder_of(data, volumes) == nullptr)
    volumes.push_back({"weft-data", data, job.out.empty() || !lies_in(out, data)});
  return volumes;
}

}  // namespace

std::vector<Volume> choose_volumes(const ClusterJob& job, const Words& given) {
  std::vector<Volume> volumes = given.empty() ? implied_volumes(job) : std::vector<Volume>();
  for (const std::string& text : given) {
    volumes.push_back(parse_volume(text));
    if (std::ranges::count(volumes, volumes.back().path, &Volume::path) > 1)
      refuse("--volume {:?}: another volume has that path. Give each its own.", text);
  }
  const Volume* out = holder_of(in_pod(job.out), volumes);
  if (!job.out.empty() && (out == nullptr || out->read_only)) {
    refuse(
        "--out {:?} is on no writable --volume, so a restart would lose its checkpoints. Move it, "
        "or add --volume CLAIM:/PATH. Relative paths lie in {}.",
        job.out.string(), kWorkFolder);
  }
  for (const Path& path : job.traces) {
    const Volume* holder = holder_of(in_pod(path), volumes);
    if (holder == nullptr ? lies_in(in_pod(path), "/tmp") : !holder->read_only) continue;
    refuse("{:?} is on no writable --volume, and a pod's root is read-only. Put it in --out.",
           in_pod(path).string());
  }
  if (!job.out.empty()) std::swap(volumes.front(), volumes[out - volumes.data()]);
  for (const Path& path : job.inputs) {
    if (holder_of(in_pod(path), volumes) != nullptr) continue;
    note("warning: no --volume holds {:?}, so it must be in the image", in_pod(path).string());
  }
  return volumes;
}

}  // namespace weft::deploy
