#include "data/sampler.h"

#include <algorithm>
#include <bit>

#include "core/error.h"

namespace weft {

Sampler::Sampler(int64_t rows, uint64_t seed, bool shuffle)
    : rows_(rows),
      key_(RandomKey{seed}.with("row order")),
      shuffle_(shuffle),
      // Halves of fewer than 3 bits mix too slowly to make small orders equally likely.
      half_bits_(std::max<int>(3, ceil_div(std::bit_width(static_cast<uint64_t>(rows - 1)), 2))) {
  if (rows < 1) fail("there are no rows to sample");
}

// A Feistel network permutes the numbers of 2 * half_bits_ bits. Applying it again until the
// result is a row permutes the rows.
int64_t Sampler::row_at(int64_t position) const {
  constexpr int kRounds = 8;
  if (!shuffle_) return position % rows_;
  const RandomKey epoch = key_.with(position / rows_);
  const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
  uint64_t row = position % rows_;
  do {
    for (int round = 0; round < kRounds; ++round) {
      const uint64_t high = row >> half_bits_, low = row & mask;
      row = low << half_bits_ | ((high ^ epoch.with(round).bits(low)) & mask);
    }
  } while (row >= static_cast<uint64_t>(rows_));
  return static_cast<int64_t>(row);
}

}  // namespace weft
