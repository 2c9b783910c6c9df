#include "importing/import.h"

#include <fmt/format.h>

#include "cli/commands.h"
#include "core/error.h"
#include "core/log.h"

namespace weft::cli {
namespace {

Json remarks_by_key(const std::vector<importing::Remark>& remarks) {
  Json all = Json::object();
  for (const auto& [key, text] : remarks) all[key] = text;
  return all;
}

class Import : public Command {
 public:
  void declare(Options& options) override {
    options.add("file", &file_, "A YAML config of TRL, Axolotl or LLaMA-Factory").required();
    options.add("--out", &out_, "Write weft's config to this file, and not to standard output");
    options.add("--skip-unsupported", &skips_, "Convert it even without the keys that weft lacks");
    options.add("--overwrite", &overwrite_, "Replace a file that is at --out");
  }

  int run() override {
    const importing::Imported imported = importing::import_config(file_);
    std::vector<std::string> lacking;
    for (const auto& [key, why] : imported.unsupported) {
      note("{}: {}.", key, why);
      lacking.push_back(key);
    }
    if (!lacking.empty() && !skips_) {
      refuse("{}: weft can't honour {}. Change those, or pass --skip-unsupported.", file_,
             fmt::join(lacking, ", "));
    }
    check_values(imported.options);
    const std::string yaml = importing::as_yaml(imported);
    if (!out_.empty()) {
      if (std::error_code absent; std::filesystem::equivalent(file_, out_, absent))
        refuse("--out {} is the file to import. Choose another.", out_);
      if (!overwrite_ && std::filesystem::exists(out_))
        refuse("{} is there already. Choose another --out, or pass --overwrite.", out_);
      write_file(out_, yaml);
      for (const auto& [key, how] : imported.differences) note("{}: {}.", key, how);
    }
    print({{"trainer", imported.trainer},
           {"config", imported.options},
           {"differences", remarks_by_key(imported.differences)},
           {"not_needed", imported.not_needed},
           {"unsupported", remarks_by_key(imported.unsupported)}},
          out_.empty() ? yaml.substr(0, yaml.size() - 1) : out_);
    return 0;
  }

 private:
  void check_values(const Json& options) const {
    JobConfig config;
    Options table("weft train");
    add_training_options(table, config);
    for (const auto& [keyword, values] : options.items())
      table.set(
          {option_name(keyword), std::vector<std::string>(values.begin(), values.end()), file_});
  }

  std::string file_, out_;
  bool skips_ = false, overwrite_ = false;
};

}  // namespace

std::unique_ptr<Command> import_command() { return std::make_unique<Import>(); }

}  // namespace weft::cli
