#pragma once

#include <deque>

#include "infer/engine_plan.h"
#include "infer/page_pool.h"
#include "infer/request.h"
#include "model/decoder.h"

namespace weft::infer {

// A text, and what the model's layers remember of its start. A copy shares all the pages, and
// whichever writes to one of them first gets a copy of it.
struct Context {
  struct Pages {
    int64_t first = 0;  // The earlier ones have left the window, and were given back.
    std::deque<Page> held;

    int64_t end() const { return first + std::ssize(held); }
  };

  Tokens tokens;
  // Two contexts can share only if these are the same. See ModelConfig::first_angle_row().
  int32_t adapter = Request::kNoAdapter;
  int64_t first_angle_row = 0;

  int64_t computed = 0;      // How many of the tokens the pages and the state have taken in.
  std::vector<Pages> pages;  // For each window that the layers have.
  Page state;                // Of all the recurrent layers and convolutions, if there are any.
};

// The memory of generation: pages of keys and values, with a pool for each size of window, and
// recurrent states.
class PagedCache {
 public:
  PagedCache(const Decoder& decoder, const Rows& memory, const EngineSettings& settings);

  // The longest start of `context`, of up to `most` tokens, that can be continued. A state can't go
  // back, and a window only as far as its pages are held.
  int64_t resumable(const Context& context, int64_t most) const;
  // Gives `context` the memory of the first `length` tokens of `source`, which is resumable there.
  void resume(Context& context, const Context& source, int64_t length) const;
  // Gives the context pages of its own for its tokens up to `end`, or in a window for a step's
  // worth of them. Returns false, and does nothing, unless each pool then has `spare` pages left.
  bool reserve(Context& context, int64_t end, int64_t spare);
  // After a step has computed `count` more of its tokens.
  void advance(Context& context, int64_t count) const;

  // Uploads the page tables for a step of these sequences, and then `padding` more.
  const KvCache& prepare(std::span<const Context* const> contexts, int64_t padding);
  // The share of the fullest pool that these hold.
  double use_by(std::span<const Context* const> contexts) const;

 private:
  struct Window {
    Window(int64_t window, int64_t pages) : tokens(window), pool(pages, ops::kPageTokens) {}
    // The first page that the token at `position` sees.
    int64_t first_page(int64_t position) const {
      return ops::first_visible(position, tokens) / ops::kPageTokens;
    }

    int64_t tokens;  // 0 is all.
    PagePool pool;
    Tensor table;
  };

  Window& window_of(int64_t tokens, const Rows& memory, const EngineSettings& settings);

  Backend& backend_;
  int64_t step_tokens_;
  std::deque<Window> windows_;
  std::optional<PagePool> states_;
  KvCache layers_;
};

}  // namespace weft::infer
