#include "backends/devices.h"

#include <charconv>
#include <vector>

#include "backends/cpu/cpu.h"
#include "backends/reference/reference.h"
#include "core/error.h"
#include "core/modules.h"
#include "ops/module.h"

namespace weft {
namespace {

template <std::unique_ptr<Backend> (*kOpen)()>
constexpr BackendModule kBuiltIn = {[] { return 1; }, [](int) { return false; },
                                    [](int) { return kOpen(); }};

const BackendModule& module_of(const DeviceKind& kind) {
  if (kind.module_needs.empty())
    return kind.is_for_tests ? kBuiltIn<open_reference> : kBuiltIn<open_cpu>;
  void* entry = load_module(kind.name, "weft_backend_module", kind.module_needs);
  return *reinterpret_cast<decltype(&weft_backend_module)>(entry)();
}

std::vector<int> accelerators_of(const BackendModule& module) {
  std::vector<int> indices;
  for (int index = 0, count = module.count_devices(); index < count; ++index) {
    if (module.is_accelerator(index)) indices.push_back(index);
  }
  return indices;
}

DeviceKind best_kind() {
  for (const DeviceKind& kind : kDeviceKinds) {
    try {
      if (!accelerators_of(module_of(kind)).empty()) return kind;
    } catch (const Error&) {
      continue;  // `weft doctor` gives the reason.
    }
  }
  return kHostKind;
}

// -1 if the name has none.
int index_in(std::string_view name) {
  const size_t colon = name.find(':');
  if (colon == std::string_view::npos) return -1;
  int index = -1;
  return std::from_chars(name.begin() + colon + 1, name.end(), index).ptr == name.end() ? index
                                                                                        : -1;
}

}  // namespace

DeviceKind device_kind(std::string_view name) {
  if (name == "auto") return best_kind();
  const DeviceKind kind = kind_of_device(name);
  if (!kind.has_backend() || (kind.name != name && index_in(name) < 0)) {
    refuse("--device {}: choose auto, cpu, cuda or sycl, with an optional :N.", name);
  }
  return kind;
}

int count_devices(std::string_view kind) { return module_of(device_kind(kind)).count_devices(); }

std::unique_ptr<Backend> open_device(std::string_view name, int local_rank) {
  const DeviceKind kind = device_kind(name);
  const BackendModule& module = module_of(kind);
  int index = index_in(name);
  if (index < 0) {
    const std::vector<int> accelerators = accelerators_of(module);
    index = accelerators.empty() ? 0 : accelerators[local_rank % accelerators.size()];
  }
  if (const int count = module.count_devices(); index >= count) {
    refuse("--device {}: the last such device here is {}:{}.", name, kind.name, count - 1);
  }
  return module.open(index);
}

}  // namespace weft
