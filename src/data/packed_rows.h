#pragma once

// Sequence packing: each row holds whole examples.

#include <functional>
#include <unordered_set>

#include "data/example_store.h"

namespace weft {

using RecordSet = std::unordered_set<uint64_t>;  // Records, by their checksum_of().

// Packs the entries of `part` whose records are `wanted`, in the seed's order, to `row_length`
// tokens for each side. A longer entry has a row of its own.
std::unique_ptr<Dataset> pack_into_rows(std::shared_ptr<const ExampleStore> store,
                                        const DataPart& part, int64_t row_length,
                                        const DataOptions& options,
                                        const std::function<bool(uint64_t record)>& wanted = {});

// The records of `part` that come last in the seed's order, and have at least `entries` entries in
// the store. Copies of a record, and the sequences of one conversation, are thus held out together.
RecordSet last_records(const ExampleStore& store, const DataPart& part, int64_t entries,
                       const DataOptions& options);

}  // namespace weft
