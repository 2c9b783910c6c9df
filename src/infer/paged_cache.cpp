#include "infer/paged_cache.h"

namespace weft::infer {
namespace {

int64_t pages_for(int64_t tokens) { return ceil_div(tokens, ops::kPageTokens); }

}  // namespace

PagedCache::PagedCache(const Decoder& decoder, const Rows& memory, const EngineSettings& settings)
    : backend_(*memory.backend), step_tokens_(settings.step_tokens) {
  const std::vector<CacheSpec>& specs = decoder.caches();
  layers_.context = settings.context;
  layers_.layers.resize(specs.size());
  std::map<CacheSpec, std::vector<size_t>> alike;
  for (size_t i = 0; i < specs.size(); ++i) alike[specs[i]].push_back(i);
  for (const auto& [spec, layers] : alike) {
    // The states beyond those of the running sequences keep prefixes for later requests.
    if (spec.is_state && !states_) states_.emplace(settings.sequences * 5 / 4 + 3, 1);
    Window* window = spec.is_state ? nullptr : &window_of(spec.window, memory, settings);
    const std::vector<Tensor> values =
        spec.is_state
            ? states_->add_layers(memory, DType::kF32, std::ssize(layers), spec.width)
            : window->pool.add_layers(memory, memory.dtype, std::ssize(layers), spec.width);
    for (size_t i = 0; i < layers.size(); ++i)
      layers_.layers[layers[i]] = {values[i], spec.is_state ? Tensor() : window->table};
  }
}

PagedCache::Window& PagedCache::window_of(int64_t tokens, const Rows& memory,
                                          const EngineSettings& settings) {
  const auto found = std::ranges::find(windows_, tokens, &Window::tokens);
  if (found != windows_.end()) return *found;
  // A sequence wastes part of its last page, and of the first in its window.
  int64_t pages = pages_for(settings.cache_tokens) + settings.sequences;
  if (tokens > 0) {
    pages = std::min(pages, (settings.sequences + 1) * (pages_for(tokens) + 2) +
                                2 * pages_for(settings.step_tokens));
  }
  Window& window = windows_.emplace_back(tokens, pages);
  const int64_t entries = 1 + std::min(pages, pages_for(settings.context));
  window.table = memory.fixed(DType::kI32, 1, settings.sequences * entries);
  return window;
}

int64_t PagedCache::resumable(const Context& context, int64_t most) const {
  const int64_t length = std::min(most, context.computed);
  if (states_ && length < context.computed) return 0;
  for (size_t i = 0; i < context.pages.size(); ++i) {
    if (windows_[i].first_page(length) < context.pages[i].first) return 0;
  }
  return length;
}

void PagedCache::resume(Context& context, const Context& source, int64_t length) const {
  context.computed = length;
  context.state = source.state;
  context.pages = source.pages;
  for (Context::Pages& pages : context.pages) pages.held.resize(pages_for(length) - pages.first);
}

bool PagedCache::reserve(Context& context, int64_t end, int64_t spare) {
  context.pages.resize(windows_.size());
  const auto end_page = [&](const Window& window) {
    return pages_for(window.tokens > 0 ? std::min(end, context.computed + step_tokens_) : end);
  };
  // Only the page of the first new token can be held already, and by others too.
  const auto next_page = [&](Context::Pages& pages) {
    const int64_t page = context.computed / ops::kPageTokens;
    return page < pages.end() ? &pages.held[page - pages.first] : nullptr;
  };

  if (states_ && context.state.use_count() != 1 && states_->free_pages() == 0) return false;
  for (size_t i = 0; i < windows_.size(); ++i) {
    const Page* next = next_page(context.pages[i]);
    const int64_t needed = std::max<int64_t>(0, end_page(windows_[i]) - context.pages[i].end()) +
                           (next != nullptr && next->use_count() > 1 ? 1 : 0);
    if (needed + spare > windows_[i].pool.free_pages()) return false;
  }

  if (states_ && !context.state) context.state = states_->take();
  if (states_) states_->make_private(context.state, backend_);
  for (size_t i = 0; i < windows_.size(); ++i) {
    Context::Pages& pages = context.pages[i];
    if (Page* next = next_page(pages)) windows_[i].pool.make_private(*next, backend_);
    while (pages.end() < end_page(windows_[i])) pages.held.push_back(windows_[i].pool.take());
  }
  return true;
}

void PagedCache::advance(Context& context, int64_t count) const {
  context.computed += count;
  for (size_t i = 0; i < windows_.size(); ++i) {
    Context::Pages& pages = context.pages[i];
    for (; pages.first < windows_[i].first_page(context.computed); ++pages.first)
      pages.held.pop_front();
  }
}

const KvCache& PagedCache::prepare(std::span<const Context* const> contexts, int64_t padding) {
  for (size_t i = 0; i < windows_.size(); ++i) {
    std::vector<int32_t> table(contexts.size() + padding);
    for (size_t s = 0; s < contexts.size(); ++s) {
      const Context::Pages& pages = contexts[s]->pages[i];
      table[s] = static_cast<int32_t>(std::ssize(table) - pages.first);
      for (const Page& page : pages.held) table.push_back(*page);
    }
    if (padding > 0) {
      std::fill_n(&table[contexts.size()], padding, static_cast<int32_t>(table.size()));
      table.push_back(PagePool::kScratch);
    }
    backend_.upload(Tensor::borrow(table), windows_[i].table.slice_cols(0, std::ssize(table)));
  }
  return layers_;
}

double PagedCache::use_by(std::span<const Context* const> contexts) const {
  double most = 0;
  for (size_t i = 0; i < windows_.size(); ++i) {
    std::vector<bool> is_held(windows_[i].pool.size() + 1);
    double held = 0;
    for (const Context* context : contexts) {
      for (const Page& page : context->pages[i].held) {
        held += is_held[*page] ? 0 : 1;
        is_held[*page] = true;
      }
    }
    most = std::max(most, held / static_cast<double>(windows_[i].pool.size()));
  }
  return most;
}

}  // namespace weft::infer
