#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/files.h"

namespace weft::cli {

// Reads messages from the terminal with libedit. Lines that are pasted together are one message,
// and Ctrl-C drops what has been typed.
class LineEditor {
 public:
  // Messages are kept in `history_file`, which only the user can read, unless it is empty.
  explicit LineEditor(Path history_file);
  ~LineEditor();

  // Nothing after Ctrl-D.
  std::optional<std::string> read();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace weft::cli
