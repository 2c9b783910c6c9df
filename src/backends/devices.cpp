#include "backends/devices.h"

#include <algorithm>
#include <charconv>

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

const BackendModule& module_of(std::string_view kind) {
  if (kind == "cpu") return kBuiltIn<open_cpu>;
  if (kind == "reference") return kBuiltIn<open_reference>;
  void* entry =
      load_module(kind, "weft_backend_module",
                  kind == "cuda" ? "the CUDA toolkit and cuDNN" : "icpx with ./run install-sycl");
  const BackendModule& module = *reinterpret_cast<decltype(&weft_backend_module)>(entry)();
  module.send_notes_to(log_line);
  return module;
}

std::vector<int> accelerators_of(const BackendModule& module) {
  std::vector<int> indices;
  for (int index = 0, count = module.count_devices(); index < count; ++index) {
    if (module.is_accelerator(index)) indices.push_back(index);
  }
  return indices;
}

std::string_view best_kind() {
  for (const std::string_view kind : kDeviceKinds) {
    try {
      if (!accelerators_of(module_of(kind)).empty()) return kind;
    } catch (const Error&) {
      continue;  // `weft doctor` gives the reason.
    }
  }
  return "cpu";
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

std::string_view device_kind(std::string_view name) {
  if (name == "auto") return best_kind();
  const std::string_view kind = name.substr(0, name.find(':'));
  if (std::ranges::count(kDeviceKinds, kind) == 0 || (kind != name && index_in(name) < 0)) {
    refuse("--device {}: choose auto, cpu, cuda or sycl, with an optional :N.", name);
  }
  return kind;
}

int count_devices(std::string_view kind) { return module_of(kind).count_devices(); }

std::unique_ptr<Backend> open_device(std::string_view name, int local_rank) {
  const std::string_view kind = device_kind(name);
  const BackendModule& module = module_of(kind);
  int index = index_in(name);
  if (index < 0) {
    const std::vector<int> accelerators = accelerators_of(module);
    index = accelerators.empty() ? 0 : accelerators[local_rank % accelerators.size()];
  }
  if (const int count = module.count_devices(); index >= count) {
    refuse("--device {}: the last such device here is {}:{}.", name, kind, count - 1);
  }
  return module.open(index);
}

}  // namespace weft
