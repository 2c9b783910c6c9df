#pragma once

#include <cstdint>

#include "core/random.h"

namespace weft {

// The order in which a run visits rows. Each epoch is its own permutation, computed and not
// stored, so a resumed run needs only its position.
class Sampler {
 public:
  Sampler(int64_t rows, uint64_t seed, bool shuffle);

  // `position` counts rows from the start of the run, over all epochs.
  int64_t row_at(int64_t position) const;

 private:
  int64_t rows_;
  RandomKey key_;
  bool shuffle_;
  int half_bits_;
};

}  // namespace weft
