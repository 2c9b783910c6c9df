#pragma once

// The twelve routes of a machine file, under the names that FlexFlow gives them.

#include "cluster/key_file.h"
#include "cluster/machine.h"

namespace weft {

struct NamedRoute {
  std::string name;  // "inter_node_gpu_fb_mem_to_sys_mem"
  Machine::Route* links;
};
std::vector<NamedRoute> named_routes(Machine& machine);

Machine::Route parse_route(const KeyLine& line);  // "pci_to_host nic pci_to_dev", or "null".
std::string format_route(const Machine::Route& route);

// Sets the default routes for the links that `machine` has.
void set_usual_routes(Machine& machine);

}  // namespace weft
