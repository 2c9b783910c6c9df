#pragma once

// What an administrator applies once, for a cluster's nodes.

#include "deploy/manifest.h"

namespace weft::deploy {

struct NodeSetup {
  Platform platform = Platform::kKubernetes;
  std::string driver = "i915";
  std::string driver_image;  // Without one, nodes keep their kernel's own driver.
  std::string plugin_image, name_space, pull_secret;
};

// Finds the nodes with Intel GPUs, loads a prebuilt driver there, and offers the GPUs to pods.
Manifest node_manifest(const NodeSetup& setup);

enum class Runtime : uint8_t { kContainerd, kContainerd1, kCriO };

// The file that lets a runtime's rootless pods open their devices.
std::string runtime_setting(Runtime runtime);
// The same for OpenShift, whose nodes take files only from a MachineConfig.
Manifest runtime_machine_config();

}  // namespace weft::deploy
