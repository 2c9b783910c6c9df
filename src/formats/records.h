#pragma once

// Files of records, read one record at a time.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/json.h"
#include "core/units.h"
#include "formats/decompress.h"

namespace weft {

constexpr int64_t kMaxRecordBytes = 64 * kMiB;
constexpr int64_t kMaxColumns = 1024;  // Of a table, and the keys of any one JSON object.

struct Record {
  int64_t place;  // Its first line, or its row; from 1.
  int64_t bytes;
  // Parses the record. Call it at most once per copy, on any thread. It refuses a malformed record,
  // and later ones can still be read.
  std::function<Json()> parse;
  std::string part;  // What `place` counts within, if not the whole file: `sheet "Prices" `.
  std::string json;  // Its text, unless it is a row of a table.
};

// Returns the next record, or nothing at the end. Refuses a file that is too damaged to read on.
using Records = std::function<std::optional<Record>()>;

// Whether a text starts like a JSON object with a key, or like a list of such objects.
bool looks_like_json(std::string_view text);

// In training data, a number that stands for text keeps its spelling: 19.90 becomes "19.90".
enum class JsonNumbers { kAsSpelled, kAsValues };
Json parse_record(std::string_view text, JsonNumbers numbers = JsonNumbers::kAsSpelled);

// One object a line, an array of objects, or indented objects one after another.
Records json_records(Input text, JsonNumbers numbers = JsonNumbers::kAsSpelled);

// CSV and TSV. The header is the first row, split by comma, semicolon, tab or bar, that `is_header`
// accepts; a title above it is skipped. Failing that, it is the first row.
using HeaderTest = std::function<bool(const std::vector<std::string>& names)>;
Records table_records(Input text, char usual_separator, const HeaderTest& is_header);

// Whether one of the first lines of a text is a header that `is_header` accepts.
bool has_header(std::string_view text, const HeaderTest& is_header);
// Whether a text begins with a line of names, and goes on with rows of as many cells.
bool looks_like_table(std::string_view text);

// Whether the values of a column are needed.
using ColumnTest = std::function<bool(const std::string& name)>;

// Given the names of the sheets that hold tables, gives those to read.
using SheetChoice = std::function<std::vector<std::string>(const std::vector<std::string>& names)>;

// The rows of an .xlsx file's visible sheets that have a header. `name` is for messages.
Records workbook_records(const File& file, const std::string& name, const HeaderTest& is_header,
                         const ColumnTest& wanted, const SheetChoice& choose);

// The formats that Apache Arrow reads, known by a file's first bytes.
enum class ArrowFormat { kParquet, kIpcFile, kIpcStream };
std::optional<ArrowFormat> arrow_format_of(std::string_view start);
Records arrow_records(const File& file, const std::string& name, ArrowFormat format,
                      const ColumnTest& wanted);
// Refuses if this build can't read them.
void require_arrow();

}  // namespace weft
