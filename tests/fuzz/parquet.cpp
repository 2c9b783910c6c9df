// The input is a Parquet file. Its rows must be read or refused.

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "formats/records.h"

using namespace weft;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) try {
  File file = File::temporary();
  file.write(bytes_of(std::span(data, size)));
  const Records rows = parquet_records(fmt::format("/proc/self/fd/{}", file.descriptor()),
                                       [](const std::string& name) { return name != "id"; });
  for (int count = 0; count < 100; ++count) {
    const std::optional<Record> row = rows();
    if (!row) break;
    row->parse();
  }
  return 0;
} catch (const InputError&) {
  return 0;
}
