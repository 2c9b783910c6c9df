#pragma once

#include <map>

#include "data/options.h"
#include "formats/hub_repository.h"

namespace weft {

// A dataset on the hub, named as hf:OWNER/NAME[/CONFIG][:SPLIT][@REVISION]. It finds each split's
// files as the `datasets` library does: by the card's `configs`, or else by their names.
class HubDataset {
 public:
  static constexpr std::string_view kPrefix = "hf:";

  explicit HubDataset(const std::string& name);

  // Downloads the split that the name gives, or else `wanted` or the one that stands in for it.
  std::vector<Path> fetch(Split wanted);
  // Whether the name gives no split, and the dataset has this one.
  bool offers(Split split) const { return split_.empty() && own_name_of(split); }

  // "OWNER/NAME".
  static std::string repository_in(const std::string& name);

 private:
  void find_commit();
  void find_splits();
  std::optional<std::string> own_name_of(Split split) const;
  Path fetch_file(const std::string& file);

  std::string name_, config_, split_, commit_;
  std::optional<HubRepository> repository_;
  bool is_online_ = false;
  std::map<std::string, std::vector<std::string>> splits_;  // Their files.
};

}  // namespace weft
