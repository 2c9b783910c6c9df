#pragma once

// The files that --data names.

#include <string>
#include <vector>

#include "data/options.h"

namespace weft {

// Expands the patterns in the order given, and sorts the files of each glob or folder. A file that
// is named directly is always taken. A folder or glob gives the files of `split`, or all its files
// if it has no splits; the validation and test splits substitute for each other. Files that are
// left out are reported.
std::vector<Path> list_data_files(const std::vector<std::string>& patterns, Split split);

// The files of exactly this split in the folders and globs, which may be none. It prints no notes.
std::vector<Path> files_of_split(const std::vector<std::string>& patterns, Split split);

}  // namespace weft
