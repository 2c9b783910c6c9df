#include "core/arena.h"

#include <algorithm>

#include "core/error.h"

namespace weft {

Memory Arena::take(int64_t bytes) {
  bytes = round_up(std::max<int64_t>(bytes, 1), kAlignment);
  auto best = holes_.end();
  for (auto hole = holes_.begin(); hole != holes_.end(); ++hole) {
    if (hole->second >= bytes && (best == holes_.end() || hole->second < best->second)) best = hole;
  }
  int64_t offset = top_;
  if (best != holes_.end()) {
    offset = best->first;
    if (best->second > bytes) holes_[offset + bytes] = best->second - bytes;
    holes_.erase(best);
  } else {
    if (bytes > capacity_ - top_) {
      fail("the step needs {} bytes of memory, and {} were planned", top_ + bytes, capacity_);
    }
    top_ += bytes;
    peak_ = std::max(peak_, top_);
  }
  return {block_.get() + offset, [this, offset, bytes](std::byte*) { give_back(offset, bytes); }};
}

int64_t Arena::in_use() const {
  int64_t bytes = top_;
  for (const auto& [offset, size] : holes_) bytes -= size;
  return bytes;
}

void Arena::give_back(int64_t offset, int64_t bytes) {
  if (const auto after = holes_.find(offset + bytes); after != holes_.end()) {
    bytes += after->second;
    holes_.erase(after);
  }
  if (auto before = holes_.lower_bound(offset); before != holes_.begin()) {
    if (--before; before->first + before->second == offset) {
      offset = before->first;
      bytes += before->second;
      holes_.erase(before);
    }
  }
  if (offset + bytes == top_) {
    top_ = offset;
  } else {
    holes_[offset] = bytes;
  }
}

}  // namespace weft
