#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/modules.h"
#include "formats/arrow_module.h"

namespace weft {
namespace {

const ArrowModule& load_arrow() {
  void* entry = load_module("arrow", "weft_arrow_module", "pyarrow");
  return *reinterpret_cast<decltype(&weft_arrow_module)>(entry)();
}

}  // namespace

std::optional<ArrowFormat> arrow_format_of(std::string_view start) {
  if (start.starts_with("PAR1") || start.starts_with("PARE")) return ArrowFormat::kParquet;
  if (start.starts_with("ARROW1")) return ArrowFormat::kIpcFile;
  if (start.starts_with("\xff\xff\xff\xff")) return ArrowFormat::kIpcStream;
  return {};
}

void require_arrow() { load_arrow(); }

Records arrow_records(const File& file, const std::string& name, ArrowFormat format,
                      const ColumnTest& wanted) {
  const ArrowRows rows = load_arrow().open(file, format, wanted);
  return [=, place = int64_t{0}]() mutable -> std::optional<Record> {
    std::optional<ArrowRow> next;
    try {
      next = rows();
    } catch (const InputError& error) {
      refuse("{} cannot be read as {}: {}", name,
             format == ArrowFormat::kParquet ? "Parquet" : "Arrow", error.what());
    }
    if (!next) return {};
    const auto parse = [row = *next] {
      if (!row.fault.empty()) refuse("{}", row.fault);
      return parse_record(row.json);
    };
    return Record{
        .place = ++place, .bytes = std::ssize(next->json), .parse = parse, .json = next->json};
  };
}

}  // namespace weft
