#pragma once

// Which columns of a record mean what, and so what kind of example it is.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/json.h"
#include "data/dataset.h"

namespace weft {

struct Shape {
  std::string_view name;
  DataKind kind;  // The kind that this shape implies.
  std::vector<std::string> required;
  std::vector<std::string> optional;
  bool lacks_reply = false;
};

// The name of the objective that such data is trained with, unless --objective names another.
std::string_view default_objective(DataKind kind);

// Without the spaces around it, and in lower case.
std::string folded(std::string_view name);

// Whether a folded() column, key or type of part stands for images, audio or video, and whether it
// also has any.
bool names_media(std::string_view name);
bool holds_media(std::string_view name, const Json& value);

class Columns {
 public:
  // `renames` are the FIELD=COLUMN of --columns. With a `kind`, only shapes that can serve it
  // are found. With `chat`, every prompt goes through the chat template. Without `needs_replies`, a
  // prompt alone is a shape too.
  Columns(const std::vector<std::string>& renames, std::optional<DataKind> kind, bool chat = false,
          bool needs_replies = true);

  struct Match {
    const Shape* shape;
    std::map<std::string, std::string> column_of;  // By field.
    bool raw = false;  // Its strings are joined as they are, and no chat template applies.
  };
  std::optional<Match> match(const std::vector<std::string>& names) const;
  // Refuses a record of no known shape. A null counts as a missing column, but for `system` and
  // `tools` as an empty one.
  Match match(const Json& record) const;

  // Refuses a record with images, audio or video, unless --columns leaves them unused.
  void require_no_media(const Json& record, const Match& match) const;

  bool might_use(const std::string& name) const;

 private:
  struct Rename {
    std::string spelling;  // The field's name as the user typed it.
    std::string column;    // After folded(). Empty if the field is to be left unused.
  };

  void keep_one_prompt(Match& match) const;
  bool is_raw(const Json& record, const Match& match) const;

  std::map<std::string, Rename> renames_;  // By field.
  std::optional<DataKind> kind_;
  bool chat_, needs_replies_;
};

// The matched values of `record`, under their fields' names, and "raw": true if the match is.
// Messages that were stored as JSON inside a string are parsed.
Json take_fields(Json record, const Columns::Match& match);

// Parses a boolean as JSON or a table's cell writes it: true, 0, "False". Any other value gives
// nothing.
std::optional<bool> truth_of(const Json& value);

// A field's value as a string. Numbers and booleans are converted.
std::string text_of(const Json& value, std::string_view field);

}  // namespace weft
