#pragma once

// Post-training data, tokenized and kept in temporary files.

#include <memory>

#include "data/corpus.h"
#include "data/spool.h"

namespace weft {

// Two examples that train on the same tokens have the same checksum.
uint64_t checksum_of(const Example& example);

struct ExampleStore {
  // What packing keeps in one row: a sequence, or all the sequences of a preference pair.
  struct Entry {
    int64_t first;  // In `tokens`.
    int32_t size;   // The tokens of all its sequences.
    int32_t sequences;
    uint64_t record;  // checksum_of() the record that it came from.
  };

  DataKind kind;
  // Each sequence is its length, negated if it is rejected, and then its ids. A token that
  // isn't learned is stored as ~id.
  Spooled<int32_t> tokens;
  Spooled<Entry> entries;
  int64_t longest_entry = 0;
  std::vector<TokenUse> uses;  // By id.
  uint64_t fingerprint;
  ChatForm chat_form;
  std::optional<PromptSet> prompts;  // One for each record, under DataOptions::keeps_prompts.

  int64_t sides() const { return kind == DataKind::kPairs ? 2 : 1; }
  void append_entry(int64_t index, Batch& batch) const;
};

// Encodes every record, cuts it to --seq, and keeps the first `shown` in the corpus's report too.
std::shared_ptr<const ExampleStore> store_examples(Corpus& corpus, int64_t shown);

}  // namespace weft
