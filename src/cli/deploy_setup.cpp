// What an administrator applies once: the nodes' setup, and queues.

#include "cli/commands.h"
#include "cli/deploy_command.h"
#include "core/error.h"
#include "deploy/kubernetes.h"
#include "deploy/node_setup.h"

namespace weft::cli {
namespace {

using namespace deploy;

class DeployNodeSetup : public DeployCommand {
 public:
  void declare(Options& options) override {
    add_platform_option(options, setup_.platform);
    options
        .add("--hardware", &setup_.hardware, "Any of gpu, gaudi, qat, sgx and dsa (default: gpu)")
        .comma_separated();
    options.add("--openshift-ai", &setup_.has_openshift_ai,
                "Add OpenShift AI's accelerator profiles");
    options.add("--driver-image", &setup_.driver_image,
                "A prebuilt driver; each node adds its kernel's version to the tag");
    options.choice("--driver", &setup_.driver, {{"i915", "i915"}, {"xe", "xe"}},
                   "The kernel module");
    options.add("--canary", &setup_.on_canaries,
                "Load it only on nodes that are labelled as canaries");
    options.add("--plugin-release", &setup_.plugin_release,
                "For qat and dsa: that of Intel's device plugin operator");
    options.add("--gaudi-registry", &setup_.gaudi_registry,
                "For gaudi: where its operator's images are");
    options.add("--gaudi-release", &setup_.gaudi_release, "And their release, as VERSION-BUILD");
    options.add("--roce", &setup_.roce, "INTERFACE=CIDR: a secondary network on each such NIC")
        .comma_separated();
    options.add("--plugin-image", &setup_.plugin_image, "In place of the operator's default");
    options.add("--namespace", &setup_.name_space, "For the Module (default: its operator's)");
    options.add("--pull-secret", &setup_.pull_secret, "For a private driver image");
    options.choice("--runtime", &runtime_,
                   {{"containerd", Runtime::kContainerd},
                    {"containerd-1", Runtime::kContainerd1},
                    {"cri-o", Runtime::kCriO}},
                   "Print instead this runtime's setting for rootless access to devices");
  }

  int run() override {
    if (runtime_ && setup_.platform == Platform::kKubernetes) {
      print_text("setting", runtime_setting(*runtime_));
      return 0;
    }
    if (runtime_.value_or(Runtime::kCriO) != Runtime::kCriO)
      refuse("OpenShift's runtime is cri-o. Pass --runtime cri-o.");
    print_manifest(runtime_ ? runtime_machine_config(setup_) : node_manifest(setup_));
    return 0;
  }

 private:
  NodeSetup setup_;
  std::optional<Runtime> runtime_;
};

class DeployQueue : public DeployCommand {
 public:
  void declare(Options& options) override {
    options.add("--name", &name_, "What jobs give as --queue");
    options.add("--namespace", &namespace_, "Of those jobs").required();
    options
        .add("--quota", &quotas_,
             "RESOURCE=AMOUNT for all that they ask for, as in cpu=64,memory=1Ti,nvidia.com/gpu=16")
        .comma_separated()
        .required();
  }

  int run() override {
    print_manifest(queue_manifest(name_, namespace_, split_pairs("--quota", quotas_)));
    return 0;
  }

 private:
  std::string name_ = "weft", namespace_;
  std::vector<std::string> quotas_;
};

}  // namespace

std::unique_ptr<Command> deploy_node_setup_command() { return std::make_unique<DeployNodeSetup>(); }
std::unique_ptr<Command> deploy_queue_command() { return std::make_unique<DeployQueue>(); }

}  // namespace weft::cli
