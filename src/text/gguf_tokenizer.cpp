// llama.cpp has two BPE tokenizers: "gpt2" for bytes, with a named way of splitting words, and
// "llama" for SentencePiece's, which merges by the score of the result.

#include "text/gguf_tokenizer.h"

#include <algorithm>

#include "core/error.h"
#include "text/chat_template.h"
#include "text/tokenizer_files.h"

namespace weft {
namespace {

enum TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

[[noreturn]] void refuse_tokenizer(const Pipeline& pipeline, std::string_view why) {
  refuse("{} {}, so llama.cpp would give other token ids. Use --format hf.", pipeline.source, why);
}

std::string name_of_splitting(const Pipeline& pipeline) {
  using Split = PreTokenizer::Split;
  std::vector<std::string_view> patterns;
  for (const PreTokenizer::Step& step : pipeline.pre_tokenizer.steps) {
    const Split* split = std::get_if<Split>(&step);
    const bool isolates = split != nullptr && split->behavior == Split::kIsolated;
    patterns.push_back(isolates ? std::string_view(split->pattern.source()) : "");
  }
  const std::pair<const char*, std::vector<std::string_view>> known[] = {
      {"gpt-2", {kGpt2Words}},
      {"smollm", {kDigit, kGpt2Words}},
      {"qwen2", {kQwen2Words}},
      {"llama-bpe", {kLlama3Words}},
      {"tekken", {kTekkenWords}}};
  for (const auto& [name, its_patterns] : known) {
    if (patterns == its_patterns) return name;
  }
  refuse_tokenizer(pipeline, "splits words unlike GPT-2, SmolLM, Qwen, Llama 3 and Tekken");
}

GgufMetadata describe_byte_level(const Pipeline& pipeline) {
  std::vector<std::string> merges;
  for (const auto& [left, right] : pipeline.model.merges())
    merges.push_back(fmt::format("{} {}", left, right));
  return {{"tokenizer.ggml.model", std::string("gpt2")},
          {"tokenizer.ggml.pre", name_of_splitting(pipeline)},
          {"tokenizer.ggml.merges", std::move(merges)}};
}

GgufMetadata describe_sentencepiece(const Pipeline& pipeline, const Tokenizer& tokenizer,
                                    int64_t vocab) {
  if (!pipeline.model.options().byte_fallback)
    refuse_tokenizer(pipeline, "has neither byte-level tokens nor byte fallback");
  const std::vector<Bpe::Pair> merges = pipeline.model.merges();
  std::vector<float> scores(vocab, -static_cast<float>(merges.size()));
  for (int64_t rank = 0; rank < std::ssize(merges); ++rank) {
    const auto& [left, right] = merges[rank];
    float& score = scores[*pipeline.model.vocabulary().id_of(std::string(left).append(right))];
    score = std::max(score, -static_cast<float>(rank));
  }
  const bool marks_start = tokenizer.token(tokenizer.encode("a").front()).starts_with("▁");
  return {{"tokenizer.ggml.model", std::string("llama")},
          {"tokenizer.ggml.scores", std::move(scores)},
          {"tokenizer.ggml.add_space_prefix", marks_start}};
}

TokenType type_of(int32_t id, const Pipeline& pipeline, const Tokenizer& tokenizer) {
  // llama.cpp would cut a token at a NUL, and then refuse it as a duplicate.
  const std::string_view token = tokenizer.token(id);
  if (token.empty() || token.find('\0') != std::string_view::npos) return kUnused;
  if (id == pipeline.model.options().unknown) return kUnknown;
  if (!pipeline.model.options().byte_level && byte_of_fallback_token(token)) return kByte;
  if (tokenizer.is_special(id)) return kControl;
  return pipeline.added.token(id).empty() ? kNormal : kUserDefined;
}

}  // namespace

GgufMetadata gguf_tokenizer(const Path& folder, int64_t vocab) {
  const Pipeline pipeline = read_tokenizer_folder(folder);
  const Tokenizer tokenizer = Tokenizer::load(folder);
  if (tokenizer.size() > vocab) {
    refuse("{} has {} tokens, and the model only {}. The two don't belong together.",
           pipeline.source, tokenizer.size(), vocab);
  }
  GgufMetadata metadata = pipeline.model.options().byte_level
                              ? describe_byte_level(pipeline)
                              : describe_sentencepiece(pipeline, tokenizer, vocab);
  std::vector<std::string> tokens;
  std::vector<int32_t> types;
  for (int32_t id = 0; id < vocab; ++id) {  // Every row needs a token, and no two may be alike.
    types.push_back(type_of(id, pipeline, tokenizer));
    tokens.push_back(types.back() == kUnused ? fmt::format("[PAD{}]", id)
                                             : std::string(tokenizer.token(id)));
  }
  metadata["tokenizer.ggml.tokens"] = std::move(tokens);
  metadata["tokenizer.ggml.token_type"] = std::move(types);
  metadata["tokenizer.ggml.add_bos_token"] = !pipeline.prefix.empty();
  metadata["tokenizer.ggml.add_eos_token"] = !pipeline.suffix.empty();

  const auto set_id = [&](const char* role, std::optional<int32_t> id) {
    if (id) metadata[fmt::format("tokenizer.ggml.{}_token_id", role)] = static_cast<uint32_t>(*id);
  };
  const ChatTemplate chat = ChatTemplate::load(folder, tokenizer);
  if (!chat.is_default()) metadata["tokenizer.chat_template"] = chat.source();
  for (const int32_t id : chat.end_of_turn_ids()) {
    if (id != pipeline.eos && !metadata.contains("tokenizer.ggml.eot_token_id")) set_id("eot", id);
  }
  // Without one, llama.cpp would take an arbitrary token for it.
  const std::optional<int32_t> bos = pipeline.bos ? pipeline.bos : pipeline.eos;
  set_id("bos", pipeline.prefix.empty() ? bos : pipeline.prefix.front());
  set_id("eos", pipeline.eos);
  set_id("unknown", pipeline.model.options().unknown);
  return metadata;
}

}  // namespace weft
