#include "comm/transport.h"

#include "core/modules.h"

namespace weft {

const TransportModule& load_transport(std::string_view name) {
  void* entry =
      load_module(name, "weft_transport_module", name == "mpi" ? "libopenmpi-dev" : "NCCL");
  return *reinterpret_cast<decltype(&weft_transport_module)>(entry)();
}

}  // namespace weft
