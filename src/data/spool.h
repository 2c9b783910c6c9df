#pragma once

// Arrays that grow with the corpus live in temporary files, and not in memory.

#include <span>
#include <vector>

#include "core/files.h"
#include "core/units.h"

namespace weft {

template <class T>
struct Spooled {
  Memory memory;
  int64_t size = 0;

  const T& operator[](int64_t index) const {
    return reinterpret_cast<const T*>(memory.get())[index];
  }
};

template <class T>
class Spool {
 public:
  int64_t size() const { return size_; }

  void append(const T& value) { append(std::span(&value, 1)); }
  void append(std::span<const T> values) {
    waiting_.insert(waiting_.end(), values.begin(), values.end());
    size_ += std::ssize(values);
    if (waiting_.size() * sizeof(T) >= kMiB) flush();
  }

  // All that was appended so far, mapped.
  Spooled<T> map() {
    flush();
    return {MappedFile(file_).memory_at(0), size_};
  }

 private:
  void flush() {
    file_.write(bytes_of(std::span(waiting_)));
    waiting_.clear();
  }

  File file_ = File::temporary();
  std::vector<T> waiting_;
  int64_t size_ = 0;
};

}  // namespace weft
