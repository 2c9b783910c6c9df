#pragma once

// Apache Arrow is large, so it lives in libweft-arrow.so, which is loaded when a file needs it.

#include <functional>
#include <optional>
#include <string>

#include "core/files.h"
#include "formats/records.h"

namespace weft {

struct ArrowRow {
  std::string json;   // The row, as a line of JSONL would hold it.
  std::string fault;  // Or why it can't be used.
};

// Returns the next row, or nothing at the end. Its errors give the cause but not the file's name.
using ArrowRows = std::function<std::optional<ArrowRow>()>;

struct ArrowModule {
  ArrowRows (*open)(const File& file, ArrowFormat format, const ColumnTest& wanted);
};

}  // namespace weft

extern "C" __attribute__((visibility("default"))) const weft::ArrowModule* weft_arrow_module();
