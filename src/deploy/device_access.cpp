#include "deploy/device_access.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "core/error.h"

namespace weft::deploy {

std::vector<Path> find_device_files(const Path& dev) {
  constexpr std::pair<const char*, std::string_view> kPlaces[] = {
      {"", "nvidia"}, {"dri", "renderD"}, {"infiniband", "uverbs"}};
  std::vector<Path> files;
  for (const auto& [folder, prefix] : kPlaces) {
    std::error_code absent;
    for (const auto& entry : std::filesystem::directory_iterator(dev / folder, absent)) {
      if (entry.path().filename().string().starts_with(prefix) && !entry.is_directory(absent))
        files.push_back(entry.path());
    }
  }
  std::ranges::sort(files);
  return files;
}

void require_access(const std::vector<Path>& files) {
  for (const Path& file : files) {
    struct stat about{};
    if (faccessat(AT_FDCWD, file.c_str(), R_OK | W_OK, AT_EACCESS) == 0 ||
        stat(file.c_str(), &about) != 0)
      continue;
    const std::string fix =
        std::getenv("KUBERNETES_SERVICE_HOST") != nullptr
            ? fmt::format(
                  "The node's container runtime needs {} = true, which `weft deploy node-setup "
                  "--runtime` prints, and the pod needs a runAsUser.",
                  kOwnershipSetting)
            : fmt::format("Join that group; for a container, pass --group-add {}.", about.st_gid);
    fail("user {} may not open {}, which belongs to user {} and group {} with mode {:o}. {}",
         geteuid(), file.string(), about.st_uid, about.st_gid, about.st_mode & 0777, fix);
  }
}

void take_up_ipc_lock() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3]{};
  if (syscall(SYS_capget, &header, sets) != 0) return;
  const uint32_t dormant = sets[0].permitted & ~sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK);
  sets[0].effective |= dormant;
  if (dormant != 0) syscall(SYS_capset, &header, sets);
}

}  // namespace weft::deploy
