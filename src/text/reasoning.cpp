#include "text/reasoning.h"

#include <algorithm>

#include "text/chat_renderer.h"

namespace weft {
namespace {

constexpr ReasoningTags kGemmaTags{"<|channel>thought", "<channel|>", "\n", "", "<channel|>", ""};
constexpr ReasoningTags kMistralTags{"[THINK]", "[/THINK]", "", "", "[/THINK]", ""};
// In gpt-oss's format, the reasoning and the answer are two messages on different channels.
constexpr ReasoningTags kHarmonyTags{.open = "<|channel|>analysis<|message|>",
                                     .close = "<|end|><|start|>assistant",
                                     .empty_closing = "<|end|><|start|>assistant",
                                     .answer = "<|channel|>final<|message|>",
                                     .aside = "<|channel|>commentary<|message|>"};

}  // namespace

const ReasoningTags& ReasoningTags::of(std::string_view source) {
  const auto has = [&](std::string_view tag) { return source.find(tag) != std::string_view::npos; };
  if (has(kEndThink)) return kThinkTags;
  if (has(kHarmonyTags.open)) return kHarmonyTags;
  if (has(kGemmaTags.close)) return kGemmaTags;
  return has(kMistralTags.close) ? kMistralTags : kThinkTags;
}

std::optional<ReasonedText> ReasonedText::of(std::string_view text) {
  const size_t end = text.rfind(kEndThink);
  if (end == std::string_view::npos) return {};
  std::string_view reasoning = stripped(text.substr(0, end));
  if (reasoning.starts_with(kThink)) reasoning = stripped(reasoning.substr(kThink.size()));
  const size_t answer = jinja::skip_python_spaces(text, end + kEndThink.size());
  return ReasonedText{text.substr(0, answer), reasoning, text.substr(answer)};
}

ThinkTagWriter::ThinkTagWriter(const ReasoningTags& own) {
  if (own == kThinkTags) return;
  replacements_ = {{own.opening(), kThinkTags.opening()},
                   {own.closing(), kThinkTags.closing()},
                   {std::string(own.close), kThinkTags.closing()}};
  if (!own.answer.empty()) replacements_.emplace_back(own.answer, "");
}

std::string ThinkTagWriter::push(std::string_view piece, bool is_last) {
  held_ += piece;
  std::string ready;
  std::string_view rest = held_;
  while (!rest.empty()) {
    const auto is_here = [&](const auto& pair) { return rest.starts_with(pair.first); };
    const auto may_follow = [&](const auto& pair) { return pair.first.starts_with(rest); };
    if (const auto tag = std::ranges::find_if(replacements_, is_here); tag != replacements_.end()) {
      ready += tag->second;
      rest.remove_prefix(tag->first.size());
    } else if (!is_last && std::ranges::any_of(replacements_, may_follow)) {
      break;
    } else {
      ready += rest.front();
      rest.remove_prefix(1);
    }
  }
  held_.erase(0, held_.size() - rest.size());
  return ready;
}

std::string_view stripped(std::string_view text) {
  text = text.substr(0, jinja::skip_python_spaces_back(text, text.size()));
  return text.substr(jinja::skip_python_spaces(text, 0));
}

}  // namespace weft
