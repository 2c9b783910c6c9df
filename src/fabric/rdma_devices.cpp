#include <algorithm>
#include <filesystem>
#include <fstream>

#include "fabric/nic.h"

namespace weft {

std::vector<std::string> unused_rdma_devices(const std::vector<Nic>& nics,
                                             const std::string& sysfs) {
  namespace fs = std::filesystem;
  std::vector<std::string> unused;
  std::error_code absent;
  for (const fs::path& device : fs::directory_iterator(sysfs + "/class/infiniband", absent)) {
    const std::string name = device.filename();
    std::string number, state;  // "4: ACTIVE"
    std::ifstream(device / "ports/1/state") >> number >> state;
    // libfabric may add a suffix to the name, as in "rdmap0s6-rdm".
    const auto is_this = [&](const std::string& rail) {
      return (rail + "-").starts_with(name + "-");
    };
    const auto uses_it = [&](const Nic& nic) { return std::ranges::any_of(nic.rails, is_this); };
    if (state == "ACTIVE" && std::ranges::none_of(nics, uses_it)) unused.push_back(name);
  }
  std::ranges::sort(unused);
  return unused;
}

}  // namespace weft
