#include "fabric/discovery/libfabric.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>

#include "core/error.h"

namespace weft::fabric {
namespace {

constexpr Version kOldestApi = {1, 17};
constexpr Version kNewestApi = {1, 20};

// Each is set only where the user has not.
constexpr std::pair<const char*, const char*> kLibraryDefaults[] = {
    {"IPATH_NO_BACKTRACE", "1"},  // Or the psm provider's library takes SIGINT and SIGTERM.
    {"FI_EFA_FORK_SAFE", "1"},    // Data loaders fork.
};

Libfabric load_libfabric() {
  for (const auto& [name, value] : kLibraryDefaults) setenv(name, value, 0);
  const char* chosen = std::getenv("WEFT_LIBFABRIC");
  const char* file = chosen != nullptr && *chosen != '\0' ? chosen : "libfabric.so.1";
  void* library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(library != nullptr ? dlsym(library, name) : nullptr);
    if (function != nullptr) return;
    fail("libfabric can't be loaded: {}. Install libfabric1, or name the file in WEFT_LIBFABRIC.",
         dlerror());
  };
  Libfabric loaded{};
  decltype(&fi_version) version = nullptr;
  find(version, "fi_version");
  find(loaded.getinfo, "fi_getinfo");
  find(loaded.dupinfo, "fi_dupinfo");
  find(loaded.freeinfo, "fi_freeinfo");
  find(loaded.fabric, "fi_fabric");
  find(loaded.strerror, "fi_strerror");
  const Version found(FI_MAJOR(version()), FI_MINOR(version()));
  if (found < kOldestApi) {
    fail("{} is libfabric {}.{}. Install {}.{} or later.", file, found.major, found.minor,
         kOldestApi.major, kOldestApi.minor);
  }
  loaded.api = std::min(found, kNewestApi);
  return loaded;
}

}  // namespace

const Libfabric& libfabric() {
  static const Libfabric kLoaded = load_libfabric();
  return kLoaded;
}

void check(ssize_t status, std::string_view doing) {
  if (status < 0) fail("libfabric failed while {}: {}.", doing, libfabric().strerror(-status));
}

Domain::Domain(fi_info& offered) : info(offered) {
  const std::string doing = fmt::format("opening {}", info.domain_attr->name);
  fabric = make_owned<fid_fabric>(
      doing, [&](auto made) { return libfabric().fabric(info.fabric_attr, made, nullptr); });
  domain = make_owned<fid_domain>(
      doing, [&](auto made) { return fi_domain(fabric.get(), &info, made, nullptr); });
}

Owned<fid_ep> Domain::make_endpoint() const {
  return make_owned<fid_ep>("making an endpoint", [&](auto made) {
    return fi_endpoint(domain.get(), &info, made, nullptr);
  });
}

bool forbid_cuda_calls(fid_ep& endpoint) {
  const auto set = [&](int option, auto value) {
    return fi_setopt(&endpoint.fid, FI_OPT_ENDPOINT, option, &value, sizeof value) == 0;
  };
  if (libfabric().api >= Version{1, 18}) return set(kOptionCudaApiPermitted, false);
  return set(FI_OPT_FI_HMEM_P2P, int{FI_HMEM_P2P_REQUIRED});
}

}  // namespace weft::fabric
