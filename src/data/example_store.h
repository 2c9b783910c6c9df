#pragma once

// Post-training data: examples that stay whole, and the rows that they are packed into.

#include <array>
#include <memory>

#include "data/corpus.h"
#include "data/spool.h"

namespace weft {

struct ExampleStore {
  struct Entry {
    int64_t first;                   // In `tokens`.
    std::array<int32_t, 2> lengths;  // The second is the rejected sequence's, or 0.

    int64_t size() const { return int64_t{lengths[0]} + lengths[1]; }
  };

  Objective objective;
  Spooled<int32_t> tokens;  // A token that isn't learned is stored as ~id.
  Spooled<Entry> entries;
  uint64_t fingerprint;
  ChatForm chat_form;
};

// Encodes every record, cuts it to --seq, and keeps the first `shown` in the corpus's report too.
std::shared_ptr<const ExampleStore> store_examples(Corpus& corpus, int64_t shown);

// Rows of the examples at places [begin, end) of the seed's order.
std::unique_ptr<Dataset> pack_into_rows(std::shared_ptr<const ExampleStore> store, int64_t begin,
                                        int64_t end, const DataOptions& options);

}  // namespace weft
