#pragma once

// What an administrator applies once, for a cluster's nodes.

#include "deploy/manifest.h"

namespace weft::deploy {

struct NodeSetup {
  Platform platform = Platform::kKubernetes;
  std::vector<std::string> hardware;  // None means Intel's GPUs alone.
  bool has_openshift_ai = false, on_canaries = false;
  std::string plugin_release, gaudi_registry, gaudi_release;
  std::vector<std::string> roce;  // Each is INTERFACE=CIDR.
  std::string driver = "i915";
  std::string driver_image;  // Without one, nodes keep their kernel's own driver.
  std::string plugin_image, name_space, pull_secret;

  bool has(std::string_view kind) const;
};

// Finds the nodes that have each kind of hardware, loads a driver there, and offers it to pods.
Manifest node_manifest(const NodeSetup& setup);

enum class Runtime : uint8_t { kContainerd, kContainerd1, kCriO };

// The file that lets a runtime's rootless pods open their devices.
std::string runtime_setting(Runtime runtime);
// The same for OpenShift, whose nodes take files only from a MachineConfig. It also has the
// kernel's arguments that QAT and DSA need.
Manifest runtime_machine_config(const NodeSetup& setup);

}  // namespace weft::deploy
