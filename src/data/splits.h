#pragma once

// Which split of a dataset a file belongs to, by the Hugging Face hub's naming.

#include <optional>
#include <set>

#include "data/options.h"

namespace weft {

// `path` starts inside the dataset's folder: "data/train-00000-of-00002.parquet", "val/a.jsonl".
std::optional<Split> split_of(const Path& path);

// Which of the splits that are `present` to read, when `wanted` is asked for. Validation and test
// substitute for each other. nullopt means the data that is in no split.
std::optional<Split> choose_split(const std::set<std::optional<Split>>& present, Split wanted);

std::string_view name_of(Split split);

}  // namespace weft
