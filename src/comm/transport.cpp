#include "comm/transport.h"

#include "core/modules.h"

namespace weft {

const TransportModule& load_transport(std::string_view name) {
  const char* needs = name == "mpi"    ? "libopenmpi-dev"
                      : name == "nccl" ? "NCCL"
                                       : "oneCCL with ./run install-oneccl";
  void* entry = load_module(name, "weft_transport_module", needs);
  return *reinterpret_cast<decltype(&weft_transport_module)>(entry)();
}

}  // namespace weft
