#pragma once

// The data files that a folder holds, known by their names.

#include <map>
#include <string>
#include <vector>

#include "core/files.h"

namespace weft {

enum class FileKind { kUnknown, kText, kJson, kCsv, kTsv, kBinary };

// Goes by the extension, ignoring its case and any compression suffix: "Chats.JSONL.gz" is JSON.
FileKind kind_of(const Path& path);

// True for README.md and LICENSE-MIT.txt, but not for license_plates.txt.
bool describes_the_data(const Path& path);

struct FolderContents {
  std::vector<Path> files;                            // Sorted.
  std::map<std::string, std::vector<Path>> left_out;  // Everything else, by the reason.
};

// Looks at any depth, and follows links.
FolderContents list_folder(const Path& folder);

}  // namespace weft
