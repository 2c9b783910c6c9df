#include "cluster/flexflow.h"

#include <algorithm>
#include <functional>
#include <map>

#include "cluster/routes.h"
#include "core/error.h"

namespace weft {

Machine read_flexflow_machine(const Path& path, const std::vector<KeyLine>& lines) {
  Machine machine{.name = path.string(), .mesh = true, .stores_and_forwards = true};
  int cores = 0, devices = 0, nics = 0;  // Per socket.

  std::map<std::string, std::function<void(const KeyLine&)>> readers;
  const auto count = [&](const char* key, int& value, bool may_be_zero) {
    readers[key] = [&value, may_be_zero](const KeyLine& line) {
      value = static_cast<int>(line.quantity(Quantity::kCount, may_be_zero));
      if (line.key != "num_nodes" && value > 1024) line.reject("the most in a node is 1024");
    };
  };
  count("num_nodes", machine.nodes, false);
  count("num_sockets_per_node", machine.sockets, false);
  count("num_cpus_per_socket", cores, true);
  count("num_gpus_per_socket", devices, false);
  count("nic_persocket", nics, true);
  const std::pair<std::string, Link*> links[] = {{"membus", &machine.membus},
                                                 {"upi", &machine.upi},
                                                 {"nic", &machine.nic},
                                                 {"pci", &machine.pci},
                                                 {"nvlink", &machine.peer}};
  // Latency is in ms. Bandwidth is called GB/s, and means 2^20 bytes a ms. FlexFlow cuts upi and
  // nic into two stages of half the latency and twice the bandwidth, which add up to the same.
  for (const auto& [name, link] : links) {
    readers[name + "_latency"] = [to = link](const KeyLine& line) {
      to->latency = line.quantity(Quantity::kNumber, true) * 1e-3;
    };
    readers[name + "_bandwidth"] = [to = link](const KeyLine& line) {
      to->bandwidth = line.quantity(Quantity::kNumber) * 0x1p20 * 1e3;
    };
  }
  for (const NamedRoute& route : named_routes(machine)) {
    readers[route.name] = [to = route.links](const KeyLine& line) { *to = parse_route(line); };
  }

  std::vector<std::string> keys;
  keys.reserve(readers.size());
  for (const auto& [key, reader] : readers) keys.push_back(key);
  for (const KeyLine& line : lines) {
    if (!line.section.empty()) line.reject("a file with [sections] must begin with `version = 1`");
    if (!readers.contains(line.key)) line.reject_key(keys);
    readers[line.key](line);
  }
  for (const std::string& key : keys) {
    if (std::ranges::count(lines, key, &KeyLine::key) > 0) continue;
    refuse("{} has no line for {}, which FlexFlow's format needs. Add one.", path.string(), key);
  }
  machine.cores = cores * machine.sockets;
  machine.devices = devices * machine.sockets;
  machine.membus.count = machine.upi.count = machine.pci.count = machine.sockets;
  machine.nic.count = std::max(1, nics * machine.sockets);
  return machine;
}

}  // namespace weft
