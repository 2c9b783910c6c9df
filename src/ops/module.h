#pragma once

// A back end that needs a vendor's libraries is a module, libweft-NAME.so, loaded on demand, so
// that the program starts on a machine without them. Modules are built with the program that loads
// them.

#include "core/log.h"
#include "ops/backend.h"

namespace weft {

struct BackendModule {
  // Fails, with the reason and the fix, when there is no device at all.
  int (*count_devices)();
  // Whether `--device auto` should prefer this device to the cpu back end.
  bool (*is_accelerator)(int index);
  std::unique_ptr<Backend> (*open)(int index);
  // The module's own copy of that function.
  decltype(&forward_notes) send_notes_to = forward_notes;
};

}  // namespace weft

extern "C" __attribute__((visibility("default"))) const weft::BackendModule* weft_backend_module();
