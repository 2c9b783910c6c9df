#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/json.h"

namespace weft {

// A JSON object of settings. A value of the wrong type is refused with its file and key; null is
// the same as absent.
class Settings {
 public:
  explicit Settings(const Path& file);
  Settings(const Json& object, std::string source);

  const Json& json() const { return *object_; }

  std::vector<std::string> keys() const;
  bool has(const std::string& key) const;
  bool is_null(const std::string& key) const;  // Present, and null.
  // Whether it is present, and other than false, 0, "" or an empty list or object.
  bool is_set(const std::string& key) const;

  // Without a fallback, the key is required.
  int64_t integer(const std::string& key, std::optional<int64_t> fallback, int64_t least,
                  int64_t most) const;
  int64_t size(const std::string& key, std::optional<int64_t> fallback = {}) const {
    return integer(key, fallback, 1, 1 << 24);
  }
  double number(const std::string& key, std::optional<double> fallback = {}) const;  // At least 0.
  double positive(const std::string& key, std::optional<double> fallback = {}) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, std::optional<std::string> fallback = {}) const;
  std::vector<int32_t> integers(const std::string& key) const;  // One, a list, or none.
  std::vector<double> numbers(const std::string& key) const;    // They may be infinite.
  std::vector<std::string> texts(const std::string& key) const;
  Settings section(const std::string& key) const;  // Empty when absent.
  Settings with(const Json& changes) const;        // These keys are added or replaced.

  // A copy that also has the keys of `defaults`, a JSON object, where these settings lack them. A
  // null stays, unless its default is an object.
  Settings with_defaults(std::string_view defaults) const;

  [[noreturn]] void reject(const std::string& key, std::string_view why) const;

 private:
  const Json* find(const std::string& key, bool required) const;

  std::shared_ptr<const Json> object_;
  std::string file_, prefix_;
};

}  // namespace weft
