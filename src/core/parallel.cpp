#include "core/parallel.h"

#include <omp.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "core/numbers.h"
#include "core/signals.h"

namespace weft {

int thread_count() { return omp_get_max_threads(); }

void set_thread_count(int threads) { omp_set_num_threads(threads); }

void parallel_for(int64_t count, int64_t grain,
                  const std::function<void(int64_t begin, int64_t end)>& work) {
  if (count <= 0) return;
  if (count <= grain) return work(0, count);
  const int64_t pieces = ceil_div(count, grain);
  int64_t failed_piece = pieces;
  std::exception_ptr failure;
#pragma omp parallel
  {
    // Permanently, since oneDNN uses the same worker threads.
    thread_local bool is_blocked = false;
    if (omp_get_thread_num() > 0 && !std::exchange(is_blocked, true)) block_signals();
#pragma omp for schedule(dynamic) nowait
    for (int64_t piece = 0; piece < pieces; ++piece) {
      try {
        work(piece * grain, std::min(count, (piece + 1) * grain));
      } catch (...) {
#pragma omp critical(weft_parallel_failure)
        if (piece < failed_piece) {
          failed_piece = piece;
          failure = std::current_exception();
        }
      }
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace weft
