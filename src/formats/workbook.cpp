#include "formats/workbook.h"

#include <fcntl.h>
#include <unistd.h>
#include <zip.h>

#include <charconv>

#include "core/error.h"
#include "formats/cell_format.h"
#include "formats/records.h"

namespace weft {
namespace {

constexpr char kWorkbookPart[] = "xl/workbook.xml";
constexpr int64_t kMostPartBytes = 2 * kGiB;  // Unpacked.

template <class Number>
std::optional<Number> number_in(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

// XML can't hold control characters, so a workbook writes them as _x000D_, and a literal "_x" as
// _x005F_x. Line ends become \n, as in text files.
std::string unescaped(std::string_view text) {
  std::string result;
  bool after_return = false;
  while (!text.empty()) {
    uint8_t code = 0;
    const bool escape = text.size() >= 7 && text.starts_with("_x00") && text[6] == '_' &&
                        std::from_chars(&text[4], &text[6], code, 16).ptr == &text[6] && code < 128;
    const char letter = escape ? static_cast<char>(code) : text[0];
    text.remove_prefix(escape ? 7 : 1);
    if (!std::exchange(after_return, letter == '\r') || letter != '\n') {
      result += letter == '\r' ? '\n' : letter;
    }
  }
  return result;
}

// A string is one <t>, or runs <r> that each have their own font and <t>.
std::string rich_text(const XmlElement& string) {
  std::string text;
  for (const XmlElement& child : string.children) {
    const XmlElement* piece = child.name == "r" ? child.child("t") : &child;
    if (piece != nullptr && piece->name == "t") text += piece->text;
  }
  return unescaped(text);
}

struct CellName {
  size_t column = 0;  // From 0.
  int64_t row = 0;    // From 1.
};

// "B7" is column 1 of row 7.
std::optional<CellName> parse_cell_name(std::string_view name) {
  const size_t letters = name.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ");
  if (letters == 0 || letters > 3) return {};
  size_t column = 0;
  for (const char letter : name.substr(0, letters)) column = column * 26 + (letter - 'A' + 1);
  return CellName{column - 1, number_in<int32_t>(name.substr(letters)).value_or(0)};
}

// Cells that are merged down a column keep their value in the top one, and it applies to all of
// them.
class MergedCells {
 public:
  explicit MergedCells(const XmlElements& ranges) {
    while (const std::optional<XmlElement> element = ranges()) {
      const std::string range = element->attribute("ref");  // "A2:A5"
      const auto top = parse_cell_name(range.substr(0, range.find(':')));
      const auto bottom = parse_cell_name(range.substr(range.find(':') + 1));
      if (top && bottom) last_rows_[top->row][top->column] = bottom->row;
    }
  }

  void fill(SheetRow& row) {
    std::erase_if(open_, [&](const auto& entry) { return entry.second.last_row < row.number; });
    for (const auto& [column, merged] : open_) {
      row.cells.resize(std::max(row.cells.size(), column + 1));
      row.cells[column] = merged.text;
    }
    const auto starting = last_rows_.find(row.number);
    if (starting == last_rows_.end()) return;
    for (const auto& [column, last_row] : starting->second) {
      if (column < row.cells.size()) open_[column] = {last_row, row.cells[column]};
    }
  }

 private:
  struct Merged {
    int64_t last_row;
    std::string text;
  };
  std::map<int64_t, std::map<size_t, int64_t>> last_rows_;  // By the top cell's row and column.
  std::map<size_t, Merged> open_;                           // By column.
};

}  // namespace

Workbook::Workbook(const File& file, std::string name) : name_(std::move(name)) {
  const int descriptor = fcntl(file.descriptor(), F_DUPFD_CLOEXEC, 0);
  zip_t* opened = zip_fdopen(descriptor, 0, nullptr);
  if (opened == nullptr) {
    close(descriptor);
    refuse("{} is a workbook or a zip archive that is cut short or damaged. Get it again.", name_);
  }
  archive_ = {opened, zip_discard};
  if (zip_name_locate(opened, kWorkbookPart, ZIP_FL_NOCASE) < 0) {
    refuse("{} is a zip archive, not an .xlsx workbook. Unpack it, or save it as .xlsx.", name_);
  }

  std::map<std::string, std::string> sheet_parts;  // By id.
  const XmlElements links = elements("xl/_rels/workbook.xml.rels", "Relationship");
  while (const std::optional<XmlElement> link = links()) {
    const std::string type = link->attribute("Type");
    const std::string part =
        (Path("/xl") / link->attribute("Target")).lexically_normal().relative_path();
    if (type.ends_with("/worksheet")) sheet_parts[link->attribute("Id")] = part;
    if (type.ends_with("/sharedStrings")) read_strings(part);
    if (type.ends_with("/styles")) read_formats(part);
  }
  const XmlElements listed = elements(kWorkbookPart, "sheet");
  while (const std::optional<XmlElement> sheet = listed()) {
    const auto part = sheet_parts.find(sheet->attribute("id"));
    if (part == sheet_parts.end()) continue;  // A chart.
    sheets_.push_back(
        {sheet->attribute("name"), part->second, sheet->attribute("state").ends_with("idden")});
  }
  if (const std::optional<XmlElement> properties = elements(kWorkbookPart, "workbookPr")()) {
    const std::string choice = properties->attribute("date1904");
    from_1904_ = choice == "1" || choice == "true";
  }
}

XmlElements Workbook::elements(const std::string& part, const std::string& name) const {
  const std::string place = fmt::format("{} ({})", name_, part);
  zip_file_t* opened = zip_fopen(archive_.get(), part.c_str(), ZIP_FL_NOCASE);
  if (opened == nullptr) {
    refuse("{} is damaged: {}. Save it again.", place, zip_strerror(archive_.get()));
  }
  const std::shared_ptr<zip_file_t> entry(opened, zip_fclose);
  zip_stat_t listed{};
  zip_stat(archive_.get(), part.c_str(), ZIP_FL_NOCASE, &listed);
  if (listed.size > kMostPartBytes) {
    refuse("{} unpacks to more than the limit of {}. Save the data as CSV.", place,
           format_bytes(kMostPartBytes));
  }
  const auto read = [entry, place, left = listed.size](std::span<char> room) mutable {
    const zip_int64_t count = zip_fread(entry.get(), room.data(), room.size());
    if (count < 0 || std::cmp_greater(count, left)) {
      refuse("{} is damaged, and cannot be unpacked. Get it again.", place);
    }
    left -= count;
    return static_cast<size_t>(count);
  };
  return xml_elements({place, read}, name);
}

void Workbook::read_strings(const std::string& part) {
  const XmlElements strings = elements(part, "si");
  while (const std::optional<XmlElement> string = strings()) strings_.push_back(rich_text(*string));
}

void Workbook::read_formats(const std::string& part) {
  std::map<std::string, std::string> own;  // The workbook's own codes, by id.
  for (const XmlElement& format : elements(part, "numFmts")().value_or(XmlElement()).children) {
    own[format.attribute("numFmtId")] = format.attribute("formatCode");
  }
  for (const XmlElement& style : elements(part, "cellXfs")().value_or(XmlElement()).children) {
    const std::string id = style.attribute("numFmtId");
    formats_.push_back(own.contains(id) ? own[id]
                                        : built_in_format(number_in<int>(id).value_or(0)));
  }
}

std::string Workbook::text_of(const XmlElement& cell) const {
  if (const XmlElement* string = cell.child("is")) return rich_text(*string);
  const std::string type = cell.attribute("t");
  const XmlElement* value = cell.child("v");
  if (value == nullptr || (value->text.empty() && type != "str")) {
    if (cell.child("f") == nullptr) return "";
    refuse("has a formula that was never calculated. Open the workbook, and save it again.");
  }
  if (type == "e") refuse("holds the error {:.40}.", value->text);
  if (type == "b") return value->text == "0" ? "false" : "true";
  if (type == "str" || type == "d") return unescaped(value->text);
  if (type == "s") {
    const size_t index = number_in<size_t>(value->text).value_or(strings_.size());
    if (index >= strings_.size()) refuse("names a string that the workbook lacks.");
    return strings_[index];
  }
  const std::optional<double> number = number_in<double>(value->text);
  if (!number) refuse("should hold a number, and holds {:.40}.", value->text);
  const size_t style = number_in<size_t>(cell.attribute("s")).value_or(0);
  return format_cell(*number, style < formats_.size() ? formats_[style] : "", from_1904_);
}

// A row or a cell that doesn't give its position follows the one before it.
SheetRow Workbook::read_row(const XmlElement& element, int64_t previous) const {
  SheetRow row{number_in<int32_t>(element.attribute("r")).value_or(previous + 1)};
  size_t column = 0;
  int64_t bytes = 0;
  for (const XmlElement& cell : element.children) {
    if (const auto name = parse_cell_name(cell.attribute("r"))) column = name->column;
    std::string text;
    try {
      text = text_of(cell);
    } catch (const InputError& error) {
      row.faults[column] = error.what();
    }
    bytes += std::ssize(text);
    if (!text.empty() && (column >= kMaxColumns || bytes > kMaxRecordBytes)) {
      refuse("{} row {} is larger than the limit of {} columns or {}.", name_, row.number,
             kMaxColumns, format_bytes(kMaxRecordBytes));
    }
    if (!text.empty()) {
      row.cells.resize(std::max(row.cells.size(), column + 1));
      row.cells[column] = std::move(text);
    }
    ++column;
  }
  return row;
}

Workbook::Rows Workbook::rows_of(const Sheet& sheet) const {
  return [this, merged = MergedCells(elements(sheet.part, "mergeCell")),
          rows = elements(sheet.part, "row"),
          previous = int64_t{0}]() mutable -> std::optional<SheetRow> {
    while (const std::optional<XmlElement> element = rows()) {
      SheetRow row = read_row(*element, previous);
      previous = row.number;
      if (are_blank(row.cells) && row.faults.empty()) continue;
      merged.fill(row);
      return row;
    }
    return {};
  };
}

}  // namespace weft
