#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace weft {

// Whether a function's backward reads values of the forward pass. That of a sum doesn't.
enum class Saves : uint8_t { kNothing, kValues };

// The backward pass, as closures that the forward pass records. Tensors are counted references, so
// what a closure captures is what is saved, and it is freed as soon as the closure has run.
class Tape {
 public:
  Tape() = default;  // It doesn't record, as suits evaluation and generation.
  explicit Tape(bool records) : records_(records) {}
  // For running again the function that ran on `first`, only to record its backward.
  static Tape replay_of(const Tape& first) {
    Tape replay(true);
    replay.last_saver_ = first.savers_;
    return replay;
  }
  // The same for a single function that saves values, without having run it.
  static Tape replay_of_one_function() {
    Tape first;
    first.savers_ = 1;
    return replay_of(first);
  }

  bool records() const { return records_; }
  bool is_replay() const { return last_saver_ != kUnknown; }
  // Asked by a function before it records. A replay reads no result from its last function that
  // saves values, nor from any after it, so those need not compute one.
  bool needs_result(Saves own) const {
    return savers_ + (own == Saves::kValues ? 1 : 0) < last_saver_;
  }

  template <class Backward>
  void record(Saves saves, Backward&& backward) {
    if (saves == Saves::kValues) ++savers_;
    if (records_) closures_.emplace_back(std::forward<Backward>(backward));
  }

  // Runs the closures, last first, and leaves the tape empty.
  void backward() {
    for (auto closures = std::exchange(closures_, {}); !closures.empty(); closures.pop_back())
      closures.back()();
  }

 private:
  static constexpr int64_t kUnknown = INT64_MAX;

  bool records_ = false;
  int64_t savers_ = 0;  // The functions so far that save values.
  int64_t last_saver_ = kUnknown;
  std::vector<std::function<void()>> closures_;
};

}  // namespace weft
