#pragma once

// The cells of an .xlsx file, which is a zip archive of XML documents.

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/table.h"
#include "formats/xml.h"

struct zip;

namespace weft {

struct SheetRow {
  int64_t number;  // From 1.
  Cells cells;
  std::map<size_t, std::string> faults;  // By column: why a cell has no value.
};

class Workbook {
 public:
  struct Sheet {
    std::string name;
    std::string part;  // Its document in the archive.
    bool hidden;
  };

  // Refuses a zip archive that isn't a workbook. `name` names the file in messages.
  Workbook(const File& file, std::string name);

  const std::vector<Sheet>& sheets() const { return sheets_; }

  // Yields the rows that aren't blank. The workbook must outlive it.
  using Rows = std::function<std::optional<SheetRow>()>;
  Rows rows_of(const Sheet& sheet) const;

 private:
  XmlElements elements(const std::string& part, const std::string& name) const;
  void read_strings(const std::string& part);
  void read_formats(const std::string& part);
  std::string text_of(const XmlElement& cell) const;
  SheetRow read_row(const XmlElement& element, int64_t previous) const;

  std::string name_;
  std::shared_ptr<zip> archive_;
  std::vector<Sheet> sheets_;
  std::vector<std::string> strings_;  // Cells name their text by its index here.
  std::vector<std::string> formats_;  // The format code of each cell style.
  bool from_1904_ = false;
};

}  // namespace weft
