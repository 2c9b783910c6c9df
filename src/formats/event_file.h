#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/files.h"

namespace weft {

// A new file of scalars in a folder that TensorBoard reads.
class EventFile {
 public:
  using Scalars = std::vector<std::pair<std::string, double>>;

  // TensorBoard forgets what earlier files in `folder` say of `first_step` and later ones.
  EventFile(const Path& folder, int64_t first_step);

  // Leaves alone what other programs wrote there.
  static void remove_all(const Path& folder);

  void add(int64_t step, const Scalars& scalars);

 private:
  void write_event(int64_t step, std::string_view fields);

  File file_;
};

}  // namespace weft
