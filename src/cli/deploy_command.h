#pragma once

#include <nlohmann/json.hpp>

#include "cli/command_line.h"
#include "deploy/manifest.h"

namespace weft::cli {

// A command that prints something to apply to a cluster.
class DeployCommand : public Command {
 protected:
  static void add_platform_option(Options& options, deploy::Platform& platform) {
    using enum deploy::Platform;
    options.choice("--platform", &platform,
                   {{"kubernetes", kKubernetes}, {"openshift", kOpenShift}}, "The kind of cluster");
  }

  // Both end in a newline already.
  void print_manifest(const deploy::Manifest& manifest) const {
    print_verbatim(manifest.list(),
                   std::string_view(manifest.yaml().data(), manifest.yaml().size() - 1));
  }
  void print_text(const char* key, std::string_view text) const {
    print_verbatim({{key, text}}, text.substr(0, text.size() - 1));
  }
};

}  // namespace weft::cli
