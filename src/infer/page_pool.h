#pragma once

#include "ops/arena_rows.h"

namespace weft::infer {

// A page's number. The page goes back to its pool when the last copy of this is destroyed.
using Page = std::shared_ptr<const int32_t>;

// Pages of device memory for a group of layers. A page has the same place in each layer's tensor.
class PagePool {
 public:
  // The rows that only pad a batch write to this page, and nothing reads it.
  static constexpr int32_t kScratch = 0;

  PagePool(int64_t pages, int64_t page_rows) : pages_(pages), page_rows_(page_rows) {}
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;

  // Returns a tensor for each of the layers: [all pages * page_rows, width].
  std::vector<Tensor> add_layers(const Rows& memory, DType dtype, int64_t layers, int64_t width);

  int64_t size() const { return pages_; }
  int64_t free_pages() const { return pages_ - ever_taken_ + std::ssize(returned_); }
  Page take();
  // Before a write: if others hold the page too, this replaces it with a copy.
  void make_private(Page& page, Backend& backend);

 private:
  int64_t pages_, page_rows_;
  // Layers of one width lie one below another, so that one copy serves them all.
  std::vector<Tensor> stacks_;  // [layers, all pages * a page's values]
  // Pages are used again before new ones are, so the host never touches memory that isn't needed.
  std::vector<int32_t> returned_;
  int32_t ever_taken_ = 0;
};

}  // namespace weft::infer
