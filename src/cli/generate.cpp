#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/error.h"
#include "core/terminal.h"
#include "session/file_generation.h"
#include "session/text_generator.h"

namespace weft::cli {
namespace {

class Generate : public Command {
 public:
  void declare(Options& options) override {
    const Options job = job_options(config_);
    options.add("--prompt", &prompt_, "The text to continue");
    options.take(job, {"--chat", "--system", "--n", "--chat-template", "--template-arg"});
    options["--chat"].help = "Make the prompt a user's message, through the chat template";

    options.section("From a file");
    options.add("--data", &config_.data.files,
                "Prompts, in any file that training reads, or one on each line of a text");
    options.add("--out", &out_,
                "The JSONL file for the replies. The same command resumes a run that was stopped");
    options.add("--overwrite", &overwrite_, "Start again, whatever --out holds");
    options.take(job, {"--max-prompts", "--columns", "--skip-bad", "--parse-special"});
    options.take(job, {"Model", "Generation", "Engine", "Device"});
  }

  int run() override {
    const DataOptions& data = config_.data;
    if (!data.files.empty()) return answer_file();
    if (!out_.empty() || overwrite_ || data.max_prompts || !data.columns.empty() || data.skip_bad ||
        data.parse_special) {
      refuse(
          "--out, --overwrite, --max-prompts, --columns, --skip-bad and --parse-special go with "
          "--data. Add it, or leave them out.");
    }
    TextGenerator generator(config_, standard_error_sink());
    Json result = config_.generation.samples ? sample(generator) : complete(generator);
    result["prompt"] = prompt_;
    if (const std::optional<uint64_t> seed = generator.seed()) result["seed"] = *seed;
    print(result, "");
    return 0;
  }

 private:
  Json complete(TextGenerator& generator) const {
    const Reply reply = generator.complete(prompt_, json ? nullptr : write_output);
    return {{"text", reply.text}, {"ids", reply.ids}, {"stop", reply.stop()}};
  }

  Json sample(TextGenerator& generator) const {
    Json result;
    int64_t count = 0;
    for (const Reply& reply : generator.complete_each(prompt_)) {
      result["completions"].push_back(reply.text);
      result["ids"].push_back(reply.ids);
      result["stops"].push_back(reply.stop());
      ++count;
      if (!json) write_output(fmt::format("{}[{}] {}", count > 1 ? "\n\n" : "", count, reply.text));
    }
    return result;
  }

  int answer_file() const {
    if (!prompt_.empty()) refuse("give --prompt or --data, not both.");
    if (out_.empty()) refuse("--data needs a file for the replies. Add --out replies.jsonl.");
    const auto [records, skipped, resumed, seed] =
        generate_file(config_, out_, overwrite_, standard_error_sink());
    Json result = {{"out", out_}, {"records", records}, {"skipped", skipped}, {"resumed", resumed}};
    if (seed) result["seed"] = *seed;
    print(result, fmt::format("{} has {} records{}{}", out_, records,
                              skipped > 0 ? fmt::format(", {} of them skipped", skipped) : "",
                              seed ? fmt::format(", sampled with --seed {}", *seed) : ""));
    return 0;
  }

  JobConfig config_;
  std::string prompt_, out_;
  bool overwrite_ = false;
};

}  // namespace

std::unique_ptr<Command> generate_command() { return std::make_unique<Generate>(); }

}  // namespace weft::cli
