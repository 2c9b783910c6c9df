// The input is an .xlsx file, and also serves as a cell's format code.

#include <nlohmann/json.hpp>

#include "formats/cell_format.h"
#include "formats/records.h"
#include "fuzz/targets.h"

void weft::fuzz::workbook(std::string_view bytes) {
  for (const double number : {0.0, -1234.5, 1e15}) format_cell(number, bytes, false);
  const InputFile input(bytes);
  const auto any = [](const auto& /*name*/) { return true; };
  const Records rows = workbook_records(input.file, "input", any, any, std::identity());
  for (int count = 0; count < 100; ++count) {
    const std::optional<Record> row = rows();
    if (!row) break;
    row->parse();
  }
}
