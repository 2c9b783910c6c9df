#include "data/prompt_rows.h"

#include <cmath>

#include "core/error.h"
#include "data/mixture.h"
#include "data/packed_rows.h"
#include "data/prompts.h"
#include "data/sampler.h"

namespace weft {
namespace {

class PromptRows : public Dataset {
 public:
  PromptRows(PromptSet prompts, ChatForm chat_form, int64_t max_positions, int64_t reply_tokens)
      : prompts_(std::move(prompts)),
        chat_form_(std::move(chat_form)),
        row_tokens_(std::min(max_positions, prompts_.longest() + reply_tokens)) {}

  DataKind kind() const override { return DataKind::kPrompts; }
  int64_t rows() const override { return prompts_.size(); }
  int64_t row_length() const override { return row_tokens_; }
  int64_t row_tokens() const override { return row_tokens_; }
  void append_row(int64_t /*row*/, Batch& /*batch*/) const override {
    fail("a prompt has no row until its reply is sampled");
  }
  uint64_t fingerprint() const override { return prompts_.fingerprint(); }
  ChatForm chat_form() const override { return chat_form_; }
  const PromptSet* prompts() const override { return &prompts_; }

 private:
  PromptSet prompts_;
  ChatForm chat_form_;
  int64_t row_tokens_;
};

uint64_t checksum_of_ids(const PromptRecord& prompt) {
  return checksum_of(Example{{Sequence{prompt.ids}}});
}

// The prompts that come last in the seed's order.
PromptSet last_prompts(const PromptSet& all, double fraction, const DataOptions& options) {
  const Sampler order(all.size(), RandomKey{options.seed}.with("examples").state, options.shuffle);
  const int64_t wanted =
      std::max<int64_t>(1, std::llround(fraction * static_cast<double>(all.size())));
  PromptSet last;
  for (int64_t place = all.size() - 1; place >= 0 && last.size() < wanted; --place) {
    if (const PromptRecord prompt = all[order.row_at(place)]; prompt.fault.empty())
      last.append(prompt);
  }
  return last;
}

}  // namespace

Datasets open_prompt_rows(const DataOptions& options, std::optional<DataOptions> held_out,
                          double fraction) {
  DataOptions whole = options;
  whole.max_prompts.reset();  // It limits the validation.
  auto [all, chat_form, parts] = open_prompts(whole);
  Datasets data;
  RecordSet held;
  if (held_out || fraction > 0) {
    if (held_out) held_out->max_prompts.reset();
    const PromptSet others =
        held_out ? open_prompts(*held_out).prompts : last_prompts(all, fraction, options);
    PromptSet& scored = data.prompts.emplace();
    for (int64_t i = 0; i < others.size(); ++i) {
      held.insert(checksum_of_ids(others[i]));
      if (i < options.max_prompts.value_or(INT64_MAX)) scored.append(others[i]);
    }
  }

  std::vector<int64_t> kept;
  for (DataPart& part : parts) {
    for (int64_t i = std::exchange(part.begin, std::ssize(kept)); i < part.end; ++i) {
      const PromptRecord prompt = all[i];
      if (prompt.fault.empty() && !held.contains(checksum_of_ids(prompt))) kept.push_back(i);
    }
    part.end = std::ssize(kept);
  }
  if (kept.empty())
    refuse("validation has every prompt of {}, so none is left to train on.", options.files[0]);
  if (const int64_t copies = all.size() - all.skipped() - std::ssize(kept); held_out && copies > 0)
    note("Not trained on, since validation has them too: {} prompts.", copies);
  const Mixture mixture(parts, options, true);
  PromptSet training;
  for (int64_t place = 0; place < mixture.rows(); ++place) {
    const auto [source, own] = mixture.source_and_row(place);
    training.append(all[kept[parts[source].begin + own]]);
  }
  data.training = std::make_unique<PromptRows>(std::move(training), std::move(chat_form),
                                               options.max_positions, options.reply_tokens);
  return data;
}

}  // namespace weft
