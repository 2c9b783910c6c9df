#pragma once

#include <cstdint>
#include <functional>

namespace weft {

// The threads that host work uses: by default, the cores that this process may run on.
int thread_count();
void set_thread_count(int threads);

// Calls work(begin, end) on consecutive pieces of [0, count), each `grain` long but the last, on
// all threads. The pieces don't depend on the number of threads. If pieces throw, the caller gets
// the exception of the earliest one.
void parallel_for(int64_t count, int64_t grain,
                  const std::function<void(int64_t begin, int64_t end)>& work);

}  // namespace weft
