#include "infer/page_pool.h"

#include "core/error.h"

namespace weft::infer {

std::vector<Tensor> PagePool::add_layers(const Rows& memory, DType dtype, int64_t layers,
                                         int64_t width) {
  const int64_t rows = (pages_ + 1) * page_rows_;
  const Tensor& stack = stacks_.emplace_back(memory.fixed(dtype, layers, rows * width));
  std::vector<Tensor> each(layers);
  for (int64_t i = 0; i < layers; ++i) each[i] = stack.slice_rows(i, 1).reshape(rows, width);
  return each;
}

Page PagePool::take() {
  if (free_pages() == 0) fail("the cache has no page left");
  if (returned_.empty()) returned_.push_back(++ever_taken_);
  const auto give_back = [this](const int32_t* number) {
    returned_.push_back(*number);
    delete number;
  };
  Page page(new int32_t(returned_.back()), give_back);
  returned_.pop_back();
  return page;
}

void PagePool::make_private(Page& page, Backend& backend) {
  if (page.use_count() == 1) return;
  const Page shared = std::exchange(page, take());
  for (const Tensor& stack : stacks_) {
    const int64_t values = stack.cols / (pages_ + 1);
    backend.run(ops::Copy{stack.slice_cols(*shared * values, values),
                          stack.slice_cols(*page * values, values)});
  }
}

}  // namespace weft::infer
