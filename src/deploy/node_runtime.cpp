// The settings of a node's container runtime and kernel, which take a restart.

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "deploy/device_access.h"
#include "deploy/node_setup.h"

namespace weft::deploy {
namespace {

constexpr char kCriOFile[] = "/etc/crio/crio.conf.d/99-weft.conf";

}  // namespace

std::string runtime_setting(Runtime runtime) {
  const std::string why = "A pod's devices then belong to its runAsUser, and not to root.";
  if (runtime == Runtime::kCriO) {
    return as_comment(fmt::format("Save as {}, and restart crio. {}", kCriOFile, why)) +
           fmt::format(
               "[crio.runtime]\n{} = true\n# RDMA can then pin memory without IPC_LOCK.\n"
               "default_ulimits = [\"memlock=-1:-1\"]\n",
               kOwnershipSetting);
  }
  return as_comment(fmt::format(
             "Merge into /etc/containerd/config.toml, and restart containerd. {} For RDMA without "
             "IPC_LOCK, also give its systemd unit LimitMEMLOCK=infinity.",
             why)) +
         fmt::format("[plugins.\"io.containerd.{}\"]\n{} = true\n",
                     runtime == Runtime::kContainerd1 ? "grpc.v1.cri" : "cri.v1.runtime",
                     kOwnershipSetting);
}

Manifest runtime_machine_config(const NodeSetup& setup) {
  std::string url = "data:,";
  for (const unsigned char c : runtime_setting(Runtime::kCriO))
    url += std::isalnum(c) || c == '_' ? std::string(1, c) : fmt::format("%{:02X}", c);
  Json fields;
  fields["metadata"]["labels"]["machineconfiguration.openshift.io/role"] = "worker";
  fields["spec"]["config"]["ignition"]["version"] = "3.2.0";
  fields["spec"]["config"]["storage"]["files"][0] = {
      {"path", kCriOFile}, {"mode", 0644}, {"overwrite", true}, {"contents", {{"source", url}}}};
  if (setup.has("qat") || setup.has("dsa"))
    fields["spec"]["kernelArguments"].push_back("intel_iommu=on,sm_on");
  if (setup.has("qat")) {
    for (const char* argument :
         {"modules_load=vfio-pci", "vfio-pci.ids=8086:4941,8086:4943,8086:4945"})
      fields["spec"]["kernelArguments"].push_back(argument);
  }
  Manifest manifest("");
  manifest.comment(fmt::format(
      "Sets {} for CRI-O, and lifts its limit on locked memory. OpenShift drains and reboots each "
      "worker to apply it, so add it when the cluster is installed if you can.",
      kOwnershipSetting));
  manifest.add_to_cluster("machineconfiguration.openshift.io/v1", "MachineConfig",
                          "99-weft-rootless-devices", fields);
  return manifest;
}

}  // namespace weft::deploy
