#include "backends/devices.h"

#include <dlfcn.h>

#include <algorithm>
#include <charconv>

#include "backends/cpu/cpu.h"
#include "backends/reference/reference.h"
#include "core/error.h"
#include "core/files.h"
#include "ops/module.h"

namespace weft {
namespace {

// Both in the build folder and once installed, modules lie at ../lib/weft from the program.
Path module_folder() {
  if (const char* chosen = std::getenv("WEFT_MODULE_PATH")) return chosen;
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib/weft";
}

// Modules stay loaded: memory and exceptions that they made may outlive their back ends.
const BackendModule& load_module(std::string_view kind) {
  const Path path = module_folder() / fmt::format("libweft-{}.so", kind);
  if (!std::filesystem::exists(path)) {
    refuse("this build has no {} back end ({} is missing). Install {}, and run ./run build again.",
           kind, path.string(),
           kind == "cuda" ? "the CUDA toolkit and cuDNN" : "icpx with ./run install-sycl");
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "weft_backend_module") : nullptr;
  if (entry == nullptr) {
    refuse(
        "the {} back end can't be loaded: {}. Install that library, or add its folder to "
        "LD_LIBRARY_PATH.",
        kind, dlerror());
  }
  return *reinterpret_cast<decltype(&weft_backend_module)>(entry)();
}

template <std::unique_ptr<Backend> (*kOpen)()>
constexpr BackendModule kBuiltIn = {[] { return 1; }, [](int) { return false; },
                                    [](int) { return kOpen(); }};

const BackendModule& module_of(std::string_view kind) {
  if (kind == "cpu") return kBuiltIn<open_cpu>;
  if (kind == "reference") return kBuiltIn<open_reference>;
  return load_module(kind);
}

std::unique_ptr<Backend> open_best() {
  for (const std::string_view kind : kDeviceKinds) {
    if (kind == "cpu") break;
    const BackendModule* module = nullptr;
    int count = 0;
    try {
      module = &module_of(kind);
      count = module->count_devices();
    } catch (const Error&) {
      continue;  // `weft doctor` gives the reason.
    }
    for (int index = 0; index < count; ++index) {
      if (module->is_accelerator(index)) return module->open(index);
    }
  }
  return module_of("cpu").open(0);
}

}  // namespace

int count_devices(std::string_view kind) { return module_of(kind).count_devices(); }

std::unique_ptr<Backend> open_device(std::string_view name) {
  if (name == "auto") return open_best();
  const std::string_view kind = name.substr(0, name.find(':'));
  bool known = std::ranges::count(kDeviceKinds, kind) > 0;
  int index = 0;
  if (kind.size() < name.size()) {
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + kind.size() + 1, end, index);
    known = known && parsed.ec == std::errc() && parsed.ptr == end && index >= 0;
  }
  if (!known) refuse("--device {}: choose auto, cpu, cuda or sycl, with an optional :N.", name);
  const BackendModule& module = module_of(kind);
  if (const int count = module.count_devices(); index >= count) {
    refuse("--device {}: the last such device here is {}:{}.", name, kind, count - 1);
  }
  return module.open(index);
}

}  // namespace weft
