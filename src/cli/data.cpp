#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/log.h"
#include "data/open.h"
#include "data/shape.h"
#include "formats/hub.h"
#include "text/tokenizer.h"

namespace weft::cli {
namespace {

// Several ordinary tokens may spell out the text of an added token, and would then look like it.
// Returns [ids]: true for each of those but the first.
std::vector<bool> inside_spelled_tokens(const std::vector<std::string>& pieces,
                                        const Tokenizer& tokenizer) {
  const std::string text = fmt::format("{}", fmt::join(pieces, ""));
  std::vector<bool> inside(pieces.size());
  const auto [ids, places] = tokenizer.encode_located(text, {});
  for (size_t i = 0, at = 0; i < pieces.size(); at += pieces[i++].size()) {
    const size_t token = std::ranges::upper_bound(places, at, {}, &ByteRange::end) - places.begin();
    if (token == ids.size() || !tokenizer.is_added(ids[token])) continue;
    // The token's byte range may include spaces that it strips.
    const size_t start = text.find(tokenizer.token(ids[token]), places[token].begin);
    inside[i] = start < at && at < start + tokenizer.token(ids[token]).size();
  }
  return inside;
}

// The text, with each run of learned tokens between ⟦ and ⟧, and ¦ inside a token that is spelled
// out.
std::string marked(const Sequence& sequence, const std::optional<Tokenizer>& tokenizer) {
  if (!tokenizer) return fmt::format("{}", fmt::join(sequence.ids, " "));
  StreamDecoder decoder(*tokenizer, {});
  std::vector<std::string> pieces;
  pieces.reserve(sequence.ids.size());
  for (const int32_t id : sequence.ids) {
    pieces.push_back(tokenizer->is_special(id)
                         ? decoder.finish() + std::string(tokenizer->token(id))
                         : decoder.push(id));
  }
  const std::vector<bool> spelled = inside_spelled_tokens(pieces, *tokenizer);

  const bool color = isatty(STDOUT_FILENO) != 0 && std::getenv("NO_COLOR") == nullptr;
  const char* marks[] = {color ? "⟧\033[0m" : "⟧", color ? "\033[32m⟦" : "⟦"};
  std::string text;
  uint8_t learning = 0;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (std::exchange(learning, sequence.learned[i]) != sequence.learned[i])
      text += marks[learning];
    text += (spelled[i] ? "¦" : "") + printable(pieces[i]);
  }
  return text + printable(decoder.finish()) + (learning != 0 ? marks[0] : "");
}

// ", chosen" or ", sequence 2 of 3", where an example has more than one.
std::string which_of(const Example& example, const Sequence& sequence) {
  const auto& all = example.sequences;
  const auto same_side = [&](const Sequence& other) { return other.rejected == sequence.rejected; };
  const int64_t count = std::ranges::count_if(all, same_side);
  const int64_t number = std::count_if(all.data(), &sequence, same_side) + 1;
  const char* side = !all.back().rejected ? "" : sequence.rejected ? ", rejected" : ", chosen";
  return side + (count > 1 ? fmt::format(", sequence {} of {}", number, count) : "");
}

struct Bin {
  int64_t least, most, examples;
};

std::vector<Bin> bins_of(const DataReport& report) {
  std::vector<Bin> bins;
  for (int64_t i = 0, least = 1; least <= report.longest; least = (int64_t{1} << i++) + 1) {
    if (bins.empty() && report.lengths[i] == 0) continue;
    bins.push_back({least, int64_t{1} << i, report.lengths[i]});
  }
  return bins;
}

std::string histogram(const DataReport& report) {
  constexpr int64_t kWidth = 40;
  const int64_t tallest = std::ranges::max(report.lengths);
  std::string text = fmt::format("Lengths in tokens (the longest is {})\n", report.longest);
  for (const auto [least, most, examples] : bins_of(report)) {
    text += fmt::format("{:>9} to {:<9}{:>9}  {}\n", least, most, examples,
                        std::string(ceil_div(examples * kWidth, tallest), '#'));
  }
  return text;
}

class Data : public Command {
 public:
  void declare(Options& options) override {
    options.add("--model", &model_, "A model folder or a hub name").required();
    options.take(job_options(config_), {"--seq", "Data"});
    options["--seq"].help = "The most tokens in a row (default: by the data)";
    options.add("--show", &shown_, "How many examples to show").within(0);
  }

  int run() override {
    config_.data.model_folder = resolve_model(model_, Need::kTokenizer);
    read_config();
    config_.data.step_rows = config_.data.seq ? 0 : 1;
    const DataReport report = inspect_data(config_.data, shown_);
    print_verbatim(json ? as_json(report) : Json(), json ? "" : as_text(report));
    return 0;
  }

 private:
  void read_config() {
    if (Tokenizer::exists_in(config_.data.model_folder))
      tokenizer_ = Tokenizer::load(config_.data.model_folder);
    const Path file = config_.data.model_folder / "config.json";
    const Json config = std::filesystem::exists(file) ? read_json_object(file) : Json::object();
    const Json text_config = config.value("text_config", Json());
    const auto number = [&](const char* key) -> std::optional<int32_t> {
      Json value = config.value(key, Json());
      if (value.is_null() && text_config.contains(key)) value = text_config[key];
      const Json& first = value.is_array() && !value.empty() ? value.front() : value;
      return first.is_number_unsigned() ? std::optional(first.get<int32_t>()) : std::nullopt;
    };
    config_.data.vocab_size =
        number("vocab_size").value_or(tokenizer_ ? tokenizer_->size() : INT32_MAX);
    config_.data.max_positions =
        number("max_position_embeddings").value_or(number("n_positions").value_or(INT32_MAX));
    config_.data.end_token = number("eos_token_id");
    config_.data.kind = wanted_kind(config_);
    config_.data.learns_from_bad = true;
    // Data can be inspected for any model, but weft knows more about one that it can train.
    try {
      const ModelConfig known = weft::read_config(Settings(config, file));
      config_.data.vocab_size = known.vocab;
      config_.data.max_positions = known.positions();
      config_.data.row_start = known.sequence_start;
    } catch (const InputError&) {
      return;
    }
  }

  Json as_json(const DataReport& report) const {
    Json result = {{"examples", report.examples},
                   {"tokens", report.tokens},
                   {"supervised_tokens", report.supervised_tokens},
                   {"skipped", report.skipped()},
                   {"bad", report.bad},
                   {"empty_files", report.empty_files},
                   {"left_out", report.left_out},
                   {"truncated", report.truncated},
                   {"objective", default_objective(report.kind)},
                   {"shape", report.shape},
                   {"rows", report.rows},
                   {"row_length", report.row_length},
                   {"longest", report.longest},
                   {"lengths", Json::array()},
                   {"losses", report.losses},
                   {"unused", report.unused},
                   {"chat_template", report.new_template ? Json(*report.new_template) : Json()},
                   {"shown", Json::array()}};
    for (const auto [least, most, examples] : bins_of(report)) {
      result["lengths"].push_back({{"least", least}, {"most", most}, {"examples", examples}});
    }
    for (const Example& example : report.first_examples) {
      for (const Sequence& sequence : example.sequences) {
        result["shown"].push_back({{"where", example.where},
                                   {"text", tokenizer_ ? tokenizer_->decode(sequence.ids) : ""},
                                   {"ids", sequence.ids},
                                   {"learned", sequence.learned},
                                   {"rejected", sequence.rejected}});
      }
    }
    return result;
  }

  std::string as_text(const DataReport& report) const {
    std::string text;
    for (const Example& example : report.first_examples) {
      for (const Sequence& sequence : example.sequences) {
        text += fmt::format("--- {}{}: {} tokens, {} ⟦learned⟧\n{}\n\n", printable(example.where),
                            which_of(example, sequence), sequence.ids.size(), sequence.supervised(),
                            marked(sequence, tokenizer_));
      }
    }
    text += histogram(report) + "\n";
    for (const std::string& loss : report.losses) text += printable(loss) + "\n";
    if (!report.unused.empty()) text += printable(report.unused_line()) + "\n";
    return text +
           fmt::format(
               "Read as {}, for --objective {}.\n"
               "Examples: {} kept ({} of them truncated), {} skipped as too long, {} as bad, "
               "{} left out as marked.\n"
               "Tokens: {}, of which {} are learned. Rows of {} tokens: {}.",
               printable(report.shape), default_objective(report.kind), report.examples,
               report.truncated, report.too_long, report.bad, report.left_out, report.tokens,
               report.supervised_tokens, report.row_length, report.rows);
  }

  std::string model_;
  JobConfig config_;
  int64_t shown_ = 3;
  std::optional<Tokenizer> tokenizer_;
};

}  // namespace

std::unique_ptr<Command> data_command() { return std::make_unique<Data>(); }

}  // namespace weft::cli
