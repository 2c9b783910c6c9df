// The input is a data file, perhaps compressed. It is read both as JSON and as a table, and is
// accepted if either way gives a conversation.

#include "formats/records.h"

#include "data/conversation.h"
#include "data/shape.h"
#include "fuzz/targets.h"

namespace weft::fuzz {
namespace {

bool is_conversation(const Record& record, const Columns& columns) try {
  const Json parsed = record.parse();
  const Json fields = take_fields(parsed, columns.match(parsed));
  std::vector<std::string> unused;
  to_conversation(fields, fields.contains("rejected") ? "chosen" : "completion", unused);
  return true;
} catch (const InputError&) {
  return false;
}

int count_conversations(std::string_view bytes, bool as_table) try {
  static const Columns columns({}, std::nullopt);
  Input text = as_text(decompressed(Input::from_bytes("input", bytes)));
  const auto is_header = [](const auto& names) { return columns.match(names).has_value(); };
  const Records next =
      as_table ? table_records(std::move(text), ',', is_header) : json_records(std::move(text));
  int found = 0;
  for (int count = 0; count < 100; ++count) {
    const std::optional<Record> record = next();
    if (!record) break;
    found += is_conversation(*record, columns) ? 1 : 0;
  }
  return found;
} catch (const InputError&) {
  return 0;
}

}  // namespace

void records(std::string_view bytes) {
  if (count_conversations(bytes, false) + count_conversations(bytes, true) == 0) {
    refuse("the input has no conversation");
  }
}

}  // namespace weft::fuzz
