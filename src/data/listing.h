#pragma once

// The files that --data names.

#include <string>
#include <vector>

#include "data/options.h"

namespace weft {

// Expands the patterns in the order given, and sorts the files of each glob or folder. A file that
// is named directly is always taken. A folder, a glob or a hub dataset gives the files of `split`,
// or all its files if it has no splits; the validation and test splits substitute for each other.
// Files that are left out are reported.
//
// If any pattern has settings, each is a source of a mixture. Otherwise they are one source.
std::vector<DataSource> list_sources(const std::vector<std::string>& patterns, Split split);
std::vector<Path> list_data_files(const std::vector<std::string>& patterns, Split split);

// The sources that have exactly this split, which may be none.
std::vector<DataSource> sources_of_split(const std::vector<std::string>& patterns, Split split);

// The patterns that are on this machine's disks, without their settings.
std::vector<std::string> local_places(const std::vector<std::string>& patterns);

}  // namespace weft
