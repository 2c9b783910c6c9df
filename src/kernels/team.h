#pragma once

#include <cmath>

#include "kernels/view.h"

namespace weft::kernels {

// The threads that share a row: a warp or a block on a GPU, and one thread on the host. All of them
// must make the same calls, and each gets the result. A back end supplies `Lanes`, which has:
//
//   lane(), size()       this thread's number, and how many there are
//   each(count, visit)   visit(i) for every i below count with i % size() == lane()
//   total(x), maximum(x) over the threads
//   total_before(x)      over the threads with a lower number
//   barrier()            after which each thread sees what the others wrote
//   Sum                  the type in which one thread adds up floats
template <class Lanes>
struct Team : Lanes {
  WEFT_DEVICE bool leads() const { return this->lane() == 0; }
  // Whether each() gives index i to this thread.
  WEFT_DEVICE bool owns(int i) const { return i % this->size() == this->lane(); }

  // The sum, and the largest, of value(i) for i below count.
  template <class Value>
  WEFT_DEVICE float sum(int count, const Value& value) const {
    typename Lanes::Sum own = 0;
    this->each(count, [&](int i) { own += value(i); });
    return this->total(static_cast<float>(own));
  }
  template <class Value>
  WEFT_DEVICE float largest(int count, const Value& value) const {
    float own = -INFINITY;
    this->each(count, [&](int i) { own = fmaxf(own, value(i)); });
    return this->maximum(own);
  }
  template <class Value>
  WEFT_DEVICE float mean(int count, const Value& value) const {
    return sum(count, value) / static_cast<float>(count);
  }
};

// Whether a GPU should give each row a whole block of threads, and not one warp.
inline bool wants_large_teams(int64_t rows, int64_t cols) {
  return cols > (rows < 1024 ? 256 : 4096);
}

}  // namespace weft::kernels
