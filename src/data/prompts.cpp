#include "data/prompts.h"

#include <nlohmann/json.hpp>

#include "data/example_encoder.h"

namespace weft {
namespace {

// Decides what becomes of the records that are bad or too long.
class PromptCollector {
 public:
  explicit PromptCollector(const DataOptions& options) : options_(options) {}

  void add(PromptRecord prompt) {
    const int64_t most = options_.longest_sequence();
    const bool is_too_long = std::ssize(prompt.ids) > most;
    if (is_too_long) {
      prompt.fault = fmt::format("the prompt has {} tokens, and {} {}.", prompt.ids.size(),
                                 options_.seq ? "--seq is" : "the model has positions for", most);
    }
    if (prompt.fault.empty()) return prompts_.append(prompt);
    const bool skips = options_.skip_bad || (is_too_long && options_.overlong == Overlong::kSkip);
    if (!skips) refuse("{}: {} Fix it, or pass --skip-bad.", prompt.where, prompt.fault);
    constexpr int64_t kNamed = 5;
    if (prompts_.skipped() < kNamed) note("{}: {} Skipped.", prompt.where, prompt.fault);
    prompts_.append({prompt.where, prompt.fields, prompt.fault});
  }

  int64_t size() const { return prompts_.size(); }

  PromptSet finish() && {
    if (prompts_.skipped() == prompts_.size())
      refuse("the data leaves no prompt: every record was skipped. Fix those above.");
    if (prompts_.skipped() > 0) note("Records skipped: {}.", prompts_.skipped());
    return std::move(prompts_);
  }

 private:
  const DataOptions& options_;
  PromptSet prompts_;
};

// Each line of a text that isn't blank, as a record of one `prompt`.
Records lines_as_prompts(Input& text) {
  return [&text, place = int64_t{0}]() mutable -> std::optional<Record> {
    for (std::string_view rest = text.peek(); !rest.empty(); rest = text.peek()) {
      ++place;
      for (size_t seen = 0; rest.size() > seen && rest.find('\n', seen) == std::string::npos;) {
        seen = rest.size();
        if (seen > kMaxRecordBytes)
          refuse("{} line {} is too long to be a prompt. Divide it.", text.name(), place);
        rest = text.peek(seen + 1);
      }
      std::string line(rest.substr(0, rest.find('\n')));
      text.skip(std::min(line.size() + 1, rest.size()));
      if (stripped(line).empty()) continue;
      const int64_t bytes = std::ssize(line);
      return Record{place, bytes, [record = Json{{"prompt", std::move(line)}}] { return record; }};
    }
    return {};
  };
}

}  // namespace

OpenedPrompts open_prompts(DataOptions options) {
  options.kind = DataKind::kExamples;  // Every shape serves it.
  options.chat |= !options.system.empty();
  options.keeps_prompts = true;
  options.needs_replies = false;
  Corpus corpus(options);
  ExampleEncoder encoder(corpus);
  PromptCollector collector(options);
  const auto encode = [&](const Json& fields, Example& example) {
    encoder.find_prompt(fields, example.prompt);
  };
  const auto take = [&](Example& example) {
    corpus.report().tokens += std::ssize(example.prompt.ids);
    collector.add(std::move(example.prompt));
  };

  for (int64_t left = options.max_prompts.value_or(INT64_MAX); left > 0;) {
    std::optional<Source> source = corpus.next_source();
    if (!source) break;
    if (source->shard) {
      refuse("{} holds tokens, and prompts come from records or from the lines of a text.",
             source->path.string());
    }
    if (source->text) {
      note_once(fmt::format("{} is plain text, so each line is a prompt.", source->path.string()));
      source->records = lines_as_prompts(*source->text);
    }
    source->records = counted_down(std::move(source->records), left);
    corpus.read_records(*source, encode, take);
    corpus.mark_end(collector.size());
  }
  for (const std::string& loss : corpus.report().losses) log_line(loss);
  if (!corpus.report().unused.empty()) log_line(corpus.report().unused_line());
  encoder.finish();
  PromptSet prompts = std::move(collector).finish();
  note("{}: {}; {} prompts of up to {} tokens.", corpus.name(), corpus.report().shape,
       prompts.size() - prompts.skipped(), prompts.longest());
  return {std::move(prompts), encoder.chat_form(), corpus.parts()};
}

PromptSet select_prompts(const PromptSet& kept, const DataOptions& options,
                         const std::function<bool(uint64_t)>& wanted) {
  PromptCollector collector(options);
  int64_t left = options.max_prompts.value_or(INT64_MAX);
  for (int64_t i = 0; i < kept.size() && left > 0; ++i) {
    PromptRecord prompt = kept[i];
    if (!wanted(prompt.example)) continue;
    collector.add(std::move(prompt));
    --left;
  }
  return std::move(collector).finish();
}

}  // namespace weft
