#include <algorithm>
#include <deque>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"
#include "formats/records.h"
#include "formats/workbook.h"

namespace weft {
namespace {

struct SheetTable {
  std::string name;
  Cells header;
  Workbook::Rows rows;  // Those below the header.
};

// Reads every visible sheet that has a header.
class WorkbookReader {
 public:
  WorkbookReader(const File& file, const std::string& name, const HeaderTest& is_header,
                 ColumnTest wanted)
      : book_(file, name), name_(name), wanted_(std::move(wanted)) {
    std::vector<std::string> left_out;
    for (const Workbook::Sheet& sheet : book_.sheets()) {
      if (sheet.hidden) {
        left_out.push_back(fmt::format("the sheet {:?} is left out: it is hidden", sheet.name));
      } else if (!add_table(sheet, is_header) && book_.rows_of(sheet)()) {
        left_out.push_back(
            fmt::format("the sheet {:?} is left out: it has no known columns", sheet.name));
      }
    }
    // With no known header anywhere, the first row is taken, so that its names can be reported.
    const bool any_known = !tables_.empty();
    for (const Workbook::Sheet& sheet : book_.sheets()) {
      if (tables_.empty() && !sheet.hidden) add_table(sheet, [](const Cells&) { return true; });
    }
    if (!any_known && !tables_.empty()) return;
    for (const std::string& line : left_out) note_once(fmt::format("{}: {}.", name_, line));
  }

  void keep_sheets(const SheetChoice& choose) {
    std::vector<std::string> names;
    std::ranges::transform(tables_, std::back_inserter(names), &SheetTable::name);
    const std::vector<std::string> kept = choose(names);
    std::erase_if(tables_, [&](auto& table) { return std::ranges::count(kept, table.name) == 0; });
  }

  std::optional<Record> next() {
    while (!tables_.empty()) {
      const SheetTable& table = tables_.front();
      std::optional<SheetRow> row = table.rows();
      if (!row) {
        tables_.pop_front();
        // The header is repeated where tables were pasted together.
      } else if (row->cells != table.header) {
        return record_of(std::move(*row), table);
      }
    }
    return {};
  }

 private:
  bool add_table(const Workbook::Sheet& sheet, const HeaderTest& is_header) {
    const Workbook::Rows rows = book_.rows_of(sheet);
    for (int passed = 0; passed < kMostTitleLines; ++passed) {
      const std::optional<SheetRow> row = rows();
      if (!row) break;
      if (!is_header(row->cells)) continue;
      const std::string place = fmt::format("{} sheet {:?} row {}", name_, sheet.name, row->number);
      if (passed > 0) note_once(place + " is taken as the header.");
      require_distinct(row->cells, place);
      tables_.push_back({sheet.name, row->cells, rows});
      return true;
    }
    return false;
  }

  Record record_of(SheetRow row, const SheetTable& table) const {
    std::string fault;
    for (const auto& [column, why] : row.faults) {
      if (column < table.header.size() && wanted_(table.header[column])) {
        fault = fmt::format("the cell under {:?} {}", table.header[column], why);
      }
    }
    int64_t bytes = 0;
    for (const std::string& cell : row.cells) bytes += std::ssize(cell);
    if (row.cells.size() > table.header.size()) {
      note_once(
          fmt::format("{} sheet {:?}: the cells beyond the header's last column are left out.",
                      name_, table.name));
    }
    row.cells.resize(table.header.size());
    return {row.number, bytes,
            [fault, cells = std::move(row.cells), header = table.header] {
              if (!fault.empty()) refuse("{}", fault);
              return row_as_object(cells, header);
            },
            book_.sheets().size() > 1 ? fmt::format("sheet {:?} ", table.name) : ""};
  }

  Workbook book_;
  std::string name_;
  ColumnTest wanted_;
  std::deque<SheetTable> tables_;
};

}  // namespace

Records workbook_records(const File& file, const std::string& name, const HeaderTest& is_header,
                         const ColumnTest& wanted, const SheetChoice& choose) {
  const auto reader = std::make_shared<WorkbookReader>(file, name, is_header, wanted);
  reader->keep_sheets(choose);
  return [reader] { return reader->next(); };
}

}  // namespace weft
