#include "infer/reply_text.h"

#include <algorithm>

namespace weft {

ReplyText::ReplyText(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
                     std::vector<std::string> stops)
    : decoder_(tokenizer, prompt), stops_(std::move(stops)) {
  std::erase(stops_, "");
}

std::string ReplyText::push(int32_t id) { return release(decoder_.push(id), false); }

std::string ReplyText::finish() { return release(decoder_.finish(), true); }

std::string ReplyText::release(std::string_view piece, bool is_last) {
  if (has_stopped_) return "";
  held_ += piece;
  size_t certain = held_.size();
  for (const std::string& stop : stops_) certain = std::min(certain, held_.find(stop));
  has_stopped_ = certain < held_.size();
  for (size_t at = 0; !has_stopped_ && !is_last && at < certain; ++at) {
    const std::string_view rest = std::string_view(held_).substr(at);
    if (std::ranges::any_of(stops_, [&](const auto& stop) { return stop.starts_with(rest); }))
      certain = at;
  }
  std::string text = held_.substr(0, certain);
  held_.erase(0, certain);
  return text;
}

}  // namespace weft
