#pragma once

// Another trainer's config on its way to weft's. Each key is taken exactly once, and what is left
// at the end is reported, so none is dropped unsaid.

#include <map>
#include <nlohmann/json.hpp>
#include <optional>

#include "core/json.h"

namespace weft::importing {

using Words = std::vector<std::string>;

struct Remark {
  std::string key, text;
};

struct Imported {
  std::string trainer;
  Json options = Json::object();    // By keyword: texts, or lists of them.
  std::vector<Remark> differences;  // Weft does the same job, but not in just the same way.
  Words not_needed;                 // They have no bearing on what is learned.
  std::vector<Remark> unsupported;
};

// One mapping of the config. Its scalars are all texts, and a key that is null counts as absent.
class Keys {
 public:
  // `prefix` is how remarks name the mapping, as in "datasets[0].".
  Keys(Json map, Imported& out, std::string prefix = "");

  bool has(const std::string& key) const { return !map_.value(key, Json()).is_null(); }
  Json take(const std::string& key);
  std::string text(const std::string& key, const std::string& otherwise = "");
  std::optional<double> number(const std::string& key);
  bool flag(const std::string& key, bool otherwise = false);
  // A list, or one text with commas.
  Words words(const std::string& key);
  Keys nested(const std::string& key) { return {take(key), out_, prefix_ + key + "."}; }
  // For a mapping inside a list, or in another file.
  Keys other(Json map, const std::string& name) {
    return {std::move(map), out_, prefix_ + name + "."};
  }

  void set(const std::string& option, const std::string& value);
  void set(const std::string& option, double value);
  void append(const std::string& option, const Words& values);
  // Sets the option to the key's value, or else to `otherwise` if there is one.
  void copy(const std::string& key, const std::string& option, const std::string& otherwise = "");
  // The same through a table of the values that weft has.
  void choose(const std::string& key, const std::string& option,
              const std::map<std::string, std::string>& values, const std::string& otherwise = "");

  void differs(const std::string& key, const std::string& how);
  void cannot(const std::string& key, const std::string& why);
  // These take the keys that are there. A * in a pattern stands for any text.
  void differ_if_given(const Words& patterns, const std::string& how);
  void ignore(const Words& patterns);
  void require_off(const Words& patterns, const std::string& why = "weft has no such feature");
  void require_one_of(const std::string& key, const Words& values);

  // Reports the keys that are left.
  void finish();

 private:
  Words matching(const Words& patterns) const;

  Json map_;
  Imported& out_;
  std::string prefix_;
};

// A dataset as --data takes it.
struct SourceText {
  // `slice` is what follows a split's name, such as "[:10%]". False if weft has no such slice.
  bool take_slice(const std::string& slice);
  void set_hub_name(const std::string& name, const std::string& config, const std::string& split,
                    const std::string& revision = "");
  void set_column(const std::string& field, const std::string& column);
  std::string text() const;

  std::string place;
  Words settings;
};

}  // namespace weft::importing
