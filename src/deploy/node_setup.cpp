#include "deploy/node_setup.h"

#include <arpa/inet.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "deploy/job.h"

namespace weft::deploy {
namespace {

constexpr std::string_view kSetupName = "weft-intel-gpu";
constexpr size_t kLongestModuleNames = 40;  // A Module's name and namespace go into one label.
constexpr const char* kHardware[] = {"gpu", "gaudi", "qat", "sgx", "dsa"};

std::string label_of(std::string_view kind) {
  return fmt::format("intel.feature.node.kubernetes.io/{}", kind);
}

// Kernel Module Management fills in each node's kernel version.
std::string tagged_by_kernel(const std::string& image) {
  if (image.find_first_of("$@") != std::string::npos) return image;
  const bool has_tag = image.find(':', image.rfind('/') + 1) != std::string::npos;
  return image + (has_tag ? "-" : ":") + "${KERNEL_FULL_VERSION}";
}

Json on_pci(const char* vendor, const Words& classes, const Words& devices = {}) {
  const auto among = [](const Words& values) { return Json{{"op", "In"}, {"value", values}}; };
  Json terms = {{"vendor", among({vendor})}};
  if (!classes.empty()) terms["class"] = among(classes);
  if (!devices.empty()) terms["device"] = among(devices);
  return {{"feature", "pci.device"}, {"matchExpressions", terms}};
}

Json with_feature(const char* feature, const char* name, const char* test = "Exists") {
  return {{"feature", feature}, {"matchExpressions", {{name, {{"op", test}}}}}};
}

// How Node Feature Discovery knows each kind. The numbers are PCI's vendors, classes and devices.
std::vector<Json> features_of(std::string_view kind) {
  if (kind == "gpu") return {on_pci("8086", {"0300", "0380"})};
  if (kind == "gaudi") return {on_pci("1da3", {})};
  if (kind == "qat")
    return {on_pci("8086", {"0b40"}, {"4940", "4942", "4944"}),
            with_feature("kernel.loadedmodule", "intel_qat")};
  if (kind == "dsa")
    return {on_pci("8086", {"0880"}, {"0b25"}), with_feature("kernel.loadedmodule", "idxd")};
  return {with_feature("cpu.cpuid", "SGXLC"), with_feature("cpu.security", "sgx.enabled", "IsTrue"),
          with_feature("kernel.config", "X86_SGX")};
}

void add_feature_rules(Manifest& manifest, const NodeSetup& setup) {
  Json fields;
  const auto add = [&](std::string_view name, const std::vector<Json>& features) -> Json& {
    return fields["spec"]["rules"].emplace_back(Json{{"name", fmt::format("intel.{}", name)},
                                                     {"matchFeatures", features},
                                                     {"labels", {{label_of(name), "true"}}}});
  };
  for (const std::string_view kind : kHardware) {
    if (!setup.has(kind)) continue;
    Json& rule = add(kind, features_of(kind));
    if (kind == "sgx") rule["extendedResources"]["sgx.intel.com/epc"] = "@cpu.security.sgx.epc";
  }
  if (setup.has("gpu")) {
    add("gpu-flex", {on_pci("8086", {"0380"}, {"56c0", "56c1"})});
    add("gpu-max", {on_pci("8086", {"0380"}, {"0bd5", "0bd6", "0bd7", "0bd9", "0bda", "0bdb"})});
  }
  const bool is_openshift = setup.platform == Platform::kOpenShift;
  manifest.comment("Node Feature Discovery labels the nodes by what they have.");
  if (is_openshift) fields["metadata"]["namespace"] = "openshift-nfd";
  manifest.add_to_cluster(is_openshift ? "nfd.openshift.io/v1alpha1" : "nfd.k8s-sigs.io/v1alpha1",
                          "NodeFeatureRule", kSetupName, fields);
}

void add_driver(Manifest& manifest, const NodeSetup& setup) {
  Json container;
  container["modprobe"] = {{"moduleName", setup.driver}, {"firmwarePath", "/firmware"}};
  // The out-of-tree driver brings its own telemetry modules, which clash with the kernel's.
  container["inTreeModulesToRemove"] = Words{setup.driver, "intel_vsec"};
  if (setup.driver == "i915")
    container["modprobe"]["modulesLoadingOrder"] = Words{"i915", "intel_vsec"};
  container["kernelMappings"][0] = {{"regexp", "^.+$"},
                                    {"containerImage", tagged_by_kernel(setup.driver_image)}};
  Json spec = {{"selector", {{label_of("gpu"), "true"}}},
               {"moduleLoader", {{"container", container}}}};
  if (setup.on_canaries) {
    spec["selector"][label_of("dgpu-canary")] = "true";
    manifest.comment(
        fmt::format("Only nodes that you label {}=true get the driver.", label_of("dgpu-canary")));
  }
  if (!setup.pull_secret.empty()) spec["imageRepoSecret"]["name"] = setup.pull_secret;
  manifest.comment(
      "Kernel Module Management loads the driver that was built for each node's kernel, with no "
      "reboot. Set worker.firmwareHostPath (in older releases, setFirmwareClassPath) to "
      "/var/lib/firmware in that operator's configuration, so that the kernel finds the image's "
      "firmware.");
  manifest.add("kmm.sigs.x-k8s.io/v1beta1", "Module", kSetupName, {{"spec", spec}});
}

void add_plugin(Manifest& manifest, const char* object, std::string_view kind, Json spec) {
  spec["nodeSelector"][label_of(kind)] = "true";
  manifest.add_to_cluster("deviceplugin.intel.com/v1", object, fmt::format("weft-intel-{}", kind),
                          {{"spec", spec}});
}

void add_gpus(Manifest& manifest, const NodeSetup& setup, const std::string& name_space) {
  // The operator's webhook refuses unshared GPUs unless the policy is written out as none.
  Json plugin = {{"sharedDevNum", 1}, {"preferredAllocationPolicy", "none"}};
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
  add_plugin(manifest, "GpuDevicePlugin", "gpu", plugin);
}

// QAT and DSA have no devices to offer until an init container has configured them.
void add_on_chip_accelerators(Manifest& manifest, const NodeSetup& setup) {
  const auto init_image = [&](std::string_view name) {
    if (setup.plugin_release.empty())
      refuse("qat and dsa need --plugin-release, the version of Intel's device plugin operator.");
    require_label("--plugin-release", setup.plugin_release);
    manifest.comment("Its nodes need the IOMMU on: see `weft deploy node-setup --runtime`.");
    return fmt::format("intel/intel-{}-initcontainer:{}", name, setup.plugin_release);
  };
  if (setup.has("qat")) {
    add_plugin(manifest, "QatDevicePlugin", "qat",
               {{"initImage", init_image("qat")},
                {"dpdkDriver", "vfio-pci"},
                {"kernelVfDrivers", Words{"4xxxvf"}},
                {"maxNumDevices", 128}});
  }
  if (setup.has("dsa"))
    add_plugin(manifest, "DsaDevicePlugin", "dsa",
               {{"initImage", init_image("idxd-config")}, {"sharedDevNum", 10}});
  if (setup.has("sgx"))  // One for each pod that a node can have.
    add_plugin(manifest, "SgxDevicePlugin", "sgx",
               {{"enclaveLimit", 110}, {"provisionLimit", 110}});
}

void add_gaudi(Manifest& manifest, const NodeSetup& setup) {
  const std::string &registry = setup.gaudi_registry, &release = setup.gaudi_release;
  if (registry.empty() || release.empty())
    refuse(
        "gaudi needs --gaudi-registry and --gaudi-release, as its operator's manual gives them.");
  require_word("--gaudi-registry", registry);
  require_label("--gaudi-release", release);
  const auto image = [&](const std::string& name, const std::string& tag) {
    return Json{{"repository", registry + "/" + name}, {"tag", tag}};
  };
  const auto installer = [&](const std::string& system) {
    return image("habana-ai-operator/driver/" + system + "/driver-installer", release);
  };
  const bool is_openshift = setup.platform == Platform::kOpenShift;
  Json spec = {{"image_registry", registry}, {"node_selector", {{label_of("gaudi"), "true"}}}};
  spec["driver"]["driver_loader"] = {
      {"images", {{"ubuntu_22.04", installer("ubuntu22.04")}, {"rhel_9.4", installer("rhel9.4")}}},
      {"repo_server", registry},
      {"repo_path", "artifactory/gaudi-installer/repos"}};
  spec["driver"]["driver_runner"]["image"] = installer(is_openshift ? "rhel9.4" : "ubuntu22.04");
  spec["device_plugin"]["image"] = image("docker-k8s-device-plugin/docker-k8s-device-plugin",
                                         release.substr(0, release.find('-')));
  spec["runtime"]["runner"]["image"] =
      image("habana-ai-operator/habana-container-runtime", release);
  spec["runtime"]["configuration"]["container_engine"] = is_openshift ? "crio" : "containerd";
  spec["metric_exporter"]["runner"]["image"] =
      image("gaudi-metric-exporter/metric-exporter", release);
  spec["feature_discovery"]["runner"]["image"] =
      image("habana-ai-operator/habanalabs-feature-discovery", release);
  spec["feature_discovery"]["nfd_plugin"] = true;
  manifest.comment(
      "Gaudi's operator loads its driver, and offers the cards as habana.ai/gaudi. That is for "
      "other "
      "programs: weft plans for Gaudi, and doesn't run on it.");
  manifest.add_to_cluster("habanalabs.habana.ai/v1", "ClusterPolicy", "habana-ai",
                          {{"spec", spec}});
}

void add_profile(Manifest& manifest, const char* name, const char* title,
                 const std::string& resource) {
  Json spec = {{"displayName", title}, {"enabled", true}, {"identifier", resource}};
  spec["tolerations"][0] = {{"key", resource}, {"operator", "Exists"}, {"effect", "NoSchedule"}};
  manifest.comment("OpenShift AI's dashboard then offers it.");
  manifest.add_to_cluster(
      "dashboard.opendatahub.io/v1", "AcceleratorProfile", name,
      {{"metadata", {{"namespace", "redhat-ods-applications"}}}, {"spec", spec}});
}

// Multus lets pods of any namespace use the networks of `default`.
void add_roce_network(Manifest& manifest, const std::string& interface, const std::string& range) {
  require_name("--roce", interface, "-", 15);
  const size_t slash = range.find('/');
  if (in_addr address{}; slash == std::string::npos ||
                         inet_pton(AF_INET, range.substr(0, slash).c_str(), &address) != 1)
    refuse("--roce {}={:?}: give a range of addresses, such as 10.10.0.0/24.", interface, range);
  const std::string name = "roce-" + interface;
  const Json config = {
      {"cniVersion", "0.3.1"}, {"name", name},
      {"type", "macvlan"},     {"master", interface},
      {"mode", "bridge"},      {"ipam", {{"type", "whereabouts"}, {"range", range}}}};
  manifest.comment(fmt::format(
      "A pod's RDMA device needs an address of its own. Give jobs --network default/{}, and the "
      "--rdma that your RDMA device plugin offers.",
      name));
  manifest.add_to_cluster(
      "k8s.cni.cncf.io/v1", "NetworkAttachmentDefinition", name,
      {{"metadata", {{"namespace", "default"}}}, {"spec", {{"config", config.dump()}}}});
}

}  // namespace

bool NodeSetup::has(std::string_view kind) const {
  return hardware.empty() ? kind == "gpu" : std::ranges::count(hardware, kind) > 0;
}

Manifest node_manifest(const NodeSetup& setup) {
  const char* usual =
      setup.platform == Platform::kOpenShift ? "openshift-kmm" : "kmm-operator-system";
  const std::string name_space = setup.name_space.empty() ? usual : setup.name_space;
  require_name("--namespace", name_space, "-", kLongestModuleNames - kSetupName.size());
  if (!setup.pull_secret.empty()) require_name("--pull-secret", setup.pull_secret, "-.", 253);

  for (const std::string& kind : setup.hardware) {
    if (std::ranges::count(kHardware, kind) == 0)
      refuse("--hardware {:?}: give any of gpu, gaudi, qat, sgx and dsa.", kind);
  }
  if (setup.on_canaries && setup.driver_image.empty())
    refuse("--canary is for a --driver-image. Add one.");
  if (setup.has_openshift_ai && setup.platform != Platform::kOpenShift)
    refuse("--openshift-ai needs --platform openshift.");

  Manifest manifest(name_space);
  add_feature_rules(manifest, setup);
  if (setup.has("gpu")) add_gpus(manifest, setup, name_space);
  add_on_chip_accelerators(manifest, setup);
  if (setup.has("gaudi")) add_gaudi(manifest, setup);
  if (setup.has_openshift_ai && setup.has("gpu"))
    add_profile(manifest, "intel-gpu", "Intel Data Center GPU", "gpu.intel.com/" + setup.driver);
  if (setup.has_openshift_ai && setup.has("gaudi"))
    add_profile(manifest, "intel-gaudi", "Intel Gaudi", "habana.ai/gaudi");
  for (const auto& [interface, range] : split_pairs("--roce", setup.roce))
    add_roce_network(manifest, interface, range);
  return manifest;
}

}  // namespace weft::deploy
