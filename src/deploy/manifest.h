#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/json.h"

namespace weft::deploy {

enum class Platform : uint8_t { kKubernetes, kOpenShift };

// Kubernetes objects, kept both as commented YAML and as a List in JSON. kubectl takes either.
class Manifest {
 public:
  // Objects that belong to a namespace get `name_space`, unless it is empty.
  explicit Manifest(std::string name_space);

  // Goes above the next object. Comments are our own words, and names that were checked.
  void comment(std::string_view text);
  // `fields` are those that follow the metadata. Its own "metadata" adds to that.
  void add(std::string_view version, std::string_view kind, std::string_view name, Json fields);
  void add_to_cluster(std::string_view version, std::string_view kind, std::string_view name,
                      const Json& fields);

  const std::string& yaml() const { return yaml_; }
  const Json& list() const { return *list_; }

 private:
  std::string namespace_, comments_, yaml_;
  std::shared_ptr<Json> list_;
};

// `text` as lines of at most 100 columns that begin with "# ".
std::string as_comment(std::string_view text);

}  // namespace weft::deploy
