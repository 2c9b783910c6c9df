#pragma once

// From files to rows. docs/data.md says what is read, and how.

#include <memory>

#include "data/options.h"
#include "data/report.h"

namespace weft {

std::unique_ptr<Dataset> open_dataset(const DataOptions& options);

struct Datasets {
  std::unique_ptr<Dataset> training, validation;
  // Those of the validation examples, under DataOptions::keeps_prompts. A stream has none.
  std::optional<PromptSet> prompts;
};

// Whole records are held out, drawn by the seed or, without shuffling, from the end. For
// pretraining it is the stream's tail.
Datasets open_split(const DataOptions& options, double validation_fraction);

// Validates on `sources`. Training leaves out their files, and every copy of their
// records, unless the two are the same data.
Datasets open_with_validation(DataOptions options, const std::vector<DataSource>& sources);

// Predicts the data's kind from the options, or else from the first record, if that can be read
// now.
std::optional<DataKind> foresee_kind(const DataOptions& options);

// What open_dataset() would find, with the first `shown` examples.
DataReport inspect_data(const DataOptions& options, int64_t shown);

// Writes the pretraining stream as one llm.c shard.
DataReport write_token_shard(DataOptions options, const Path& shard);

}  // namespace weft
