#include "deploy/node_setup.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "deploy/device_access.h"
#include "deploy/job.h"

namespace weft::deploy {
namespace {

constexpr std::string_view kSetupName = "weft-intel-gpu";
constexpr size_t kLongestModuleNames = 40;  // A Module's name and namespace go into one label.
constexpr char kGpuLabel[] = "intel.feature.node.kubernetes.io/gpu";
constexpr char kCriOFile[] = "/etc/crio/crio.conf.d/99-weft.conf";

// Kernel Module Management fills in each node's kernel version.
std::string tagged_by_kernel(const std::string& image) {
  if (image.find_first_of("$@") != std::string::npos) return image;
  const bool has_tag = image.find(':', image.rfind('/') + 1) != std::string::npos;
  return image + (has_tag ? "-" : ":") + "${KERNEL_FULL_VERSION}";
}

void add_feature_rule(Manifest& manifest, Platform platform) {
  // Intel's vendor number; the classes of VGA and of other display controllers.
  Json rule = Json::parse(R"({"name": "intel.gpu", "matchFeatures": [{"feature": "pci.device",
    "matchExpressions": {"vendor": {"op": "In", "value": ["8086"]},
                         "class": {"op": "In", "value": ["0300", "0380"]}}}]})");
  rule["labels"][kGpuLabel] = "true";
  Json fields;
  fields["spec"]["rules"].push_back(rule);
  manifest.comment("Node Feature Discovery labels the nodes that have an Intel GPU.");
  if (platform == Platform::kOpenShift) fields["metadata"]["namespace"] = "openshift-nfd";
  manifest.add_to_cluster(
      platform == Platform::kOpenShift ? "nfd.openshift.io/v1alpha1" : "nfd.k8s-sigs.io/v1alpha1",
      "NodeFeatureRule", kSetupName, fields);
}

void add_driver(Manifest& manifest, const NodeSetup& setup) {
  Json container;
  container["modprobe"] = {{"moduleName", setup.driver}, {"firmwarePath", "/firmware"}};
  container["inTreeModulesToRemove"].push_back(setup.driver);
  container["kernelMappings"][0] = {{"regexp", "^.+$"},
                                    {"containerImage", tagged_by_kernel(setup.driver_image)}};
  Json spec = {{"selector", {{kGpuLabel, "true"}}}, {"moduleLoader", {{"container", container}}}};
  if (!setup.pull_secret.empty()) spec["imageRepoSecret"]["name"] = setup.pull_secret;
  manifest.comment(
      "Kernel Module Management loads the driver that was built for each node's kernel, with no "
      "reboot. Set worker.firmwareHostPath (in older releases, setFirmwareClassPath) to "
      "/var/lib/firmware in that operator's configuration, so that the kernel finds the image's "
      "firmware.");
  manifest.add("kmm.sigs.x-k8s.io/v1beta1", "Module", kSetupName, {{"spec", spec}});
}

}  // namespace

Manifest node_manifest(const NodeSetup& setup) {
  const char* usual =
      setup.platform == Platform::kOpenShift ? "openshift-kmm" : "kmm-operator-system";
  const std::string name_space = setup.name_space.empty() ? usual : setup.name_space;
  require_name("--namespace", name_space, "-", kLongestModuleNames - kSetupName.size());
  if (!setup.pull_secret.empty()) require_name("--pull-secret", setup.pull_secret, "-.", 253);

  Manifest manifest(name_space);
  add_feature_rule(manifest, setup.platform);
  // The operator's webhook refuses unshared GPUs unless the policy is written out as none.
  Json plugin = {{"sharedDevNum", 1},
                 {"preferredAllocationPolicy", "none"},
                 {"nodeSelector", {{kGpuLabel, "true"}}}};
  if (setup.driver_image.empty()) {
    manifest.comment("Nodes keep their kernel's own driver. --driver-image loads a prebuilt one.");
  } else {
    require_word("--driver-image", setup.driver_image);
    add_driver(manifest, setup);
    plugin["nodeSelector"]
          [fmt::format("kmm.node.kubernetes.io/{}.{}.ready", name_space, kSetupName)] = "";
  }
  if (!setup.plugin_image.empty()) {
    require_word("--plugin-image", setup.plugin_image);
    plugin["image"] = setup.plugin_image;
  }
  manifest.comment(fmt::format(
      "Intel's device plugin offers the GPUs as gpu.intel.com/{}. Rootless pods can open them only "
      "with the setting that `weft deploy node-setup --runtime` prints.",
      setup.driver));
  manifest.add_to_cluster("deviceplugin.intel.com/v1", "GpuDevicePlugin", kSetupName,
                          {{"spec", plugin}});
  return manifest;
}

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

Manifest runtime_machine_config() {
  std::string url = "data:,";
  for (const unsigned char c : runtime_setting(Runtime::kCriO))
    url += std::isalnum(c) || c == '_' ? std::string(1, c) : fmt::format("%{:02X}", c);
  Json fields;
  fields["metadata"]["labels"]["machineconfiguration.openshift.io/role"] = "worker";
  fields["spec"]["config"]["ignition"]["version"] = "3.2.0";
  fields["spec"]["config"]["storage"]["files"][0] = {
      {"path", kCriOFile}, {"mode", 0644}, {"overwrite", true}, {"contents", {{"source", url}}}};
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
