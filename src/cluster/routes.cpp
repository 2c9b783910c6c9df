#include "cluster/routes.h"

#include <fmt/core.h>

#include <algorithm>

namespace weft {
namespace {

// The first name of each link is the one used for output.
constexpr std::pair<std::string_view, LinkKind> kLinkNames[] = {
    {"membus", LinkKind::kMembus},   {"upi", LinkKind::kUpi},       {"pci", LinkKind::kPci},
    {"peer", LinkKind::kPeer},       {"nic", LinkKind::kNic},       {"nvlink", LinkKind::kPeer},
    {"pci_to_host", LinkKind::kPci}, {"pci_to_dev", LinkKind::kPci}};
using LinkName = std::pair<std::string_view, LinkKind>;

}  // namespace

std::vector<NamedRoute> named_routes(Machine& machine) {
  constexpr const char* kMemories[] = {"sys_mem", "gpu_fb_mem"};
  constexpr const char* kDistances[] = {"intra_socket", "inter_socket", "inter_node"};
  std::vector<NamedRoute> result;
  for (int from = 0; from < 2; ++from) {
    for (int to = 0; to < 2; ++to) {
      for (int far = 0; far < 3; ++far) {
        result.push_back(
            {fmt::format("{}_{}_to_{}", kDistances[far], kMemories[from], kMemories[to]),
             &machine.routes[from][to][far]});
      }
    }
  }
  return result;
}

Machine::Route parse_route(const KeyLine& line) {
  Machine::Route route;
  for (const std::string& word : line.words()) {
    if (word == "null") continue;
    const LinkName* found = std::ranges::find(kLinkNames, word, &LinkName::first);
    if (found == std::end(kLinkNames)) {
      line.reject(
          fmt::format("there is no link `{:.80}`. A path lists membus, upi, nic, "
                      "pci_to_host, pci_to_dev and nvlink, or is null",
                      word));
    }
    route.push_back(found->second);
  }
  return route;
}

std::string format_route(const Machine::Route& route) {
  std::string text;
  for (const LinkKind kind : route) {
    text += fmt::format(" {}", std::ranges::find(kLinkNames, kind, &LinkName::second)->first);
  }
  return text.empty() ? "null" : text.substr(1);
}

void set_usual_routes(Machine& machine) {
  using enum LinkKind;
  // A CPU has no bus to its own memory, and a device's NIC reads its memory directly.
  const auto through = [&](Machine::Route route) {
    std::erase_if(route, [&](LinkKind kind) { return kind != kNic && !machine.link(kind); });
    return route;
  };
  auto& [host, device] = machine.routes;
  host[0] = {through({kMembus}), through({kUpi}), {kNic}};
  host[1] = {through({kMembus, kPci}), through({kUpi, kPci}), through({kNic, kPci})};
  device[0] = {through({kPci, kMembus}), through({kPci, kUpi}), through({kPci, kNic})};
  device[1] = {Machine::Route{kPeer}, {kPeer}, through({kPci, kNic, kPci})};
  if (machine.peer || !machine.pci) return;
  device[1][0] = {kPci, kPci};
  device[1][1] = through({kPci, kUpi, kPci});
}

}  // namespace weft
