#include "session/file_generation.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "data/listing.h"
#include "session/batch_generator.h"
#include "session/completions_file.h"
#include "session/model_setup.h"

namespace weft {
namespace {

// It reads all the weights.
std::string model_fingerprint(const ModelOptions& options, const ModelFiles& files) {
  Checksum sum;
  sum.add(to_json_line(files.settings.json()));
  sum.add(options.from_scratch ? std::to_string(options.seed.value_or(0))
                               : files.base_checksum() + files.adapter_checksum());
  sum.add(fmt::format(" {} {}", files.lora.alpha, files.lora.rank_stabilized));
  for (const auto& [name, size] : files.lora.sizes) sum.add(fmt::format("{} {}", name, size.alpha));
  return hex(sum.value());
}

}  // namespace

void require_apart_from_data(const Path& out, const DataOptions& data) {
  Log silent;  // Reading the data will say which files are left out.
  const LogScope log_scope(silent);
  for (const Path& file : list_data_files(data.files, Split::kTest)) {
    if (std::error_code absent; std::filesystem::equivalent(file, out, absent))
      refuse("--out {} is among the files of --data. Choose another place.", out.string());
  }
}

GeneratedFile generate_file(JobConfig config, const Path& out, bool overwrite, LogSink sink) {
  Log log{std::move(sink)};
  const LogScope log_scope(log);
  const ModelFiles files = open_model(config.model);
  CompletionsFile file(out, overwrite, config.generation.samples.has_value());
  require_apart_from_data(out, config.data);  // Only now does a folder or a glob show a new file.
  const Worker worker(config, nullptr);

  const CompletionsFile::Start earlier = file.earlier_start();
  config.data.clock = earlier.clock;
  BatchGenerator generator(config, files, worker, open_test_prompts(config, files, worker.world()));
  if (earlier.seed && !config.model.seed) generator.set_seed(*earlier.seed);
  const PromptSet& prompts = generator.prompts();
  Description settings = generator.settings();
  settings["--model"] = model_fingerprint(config.model, files);

  // Whatever can refuse the job comes before --overwrite empties the file.
  const std::unique_ptr<Model> model = generator.load_model();
  const int64_t done = file.begin(settings, {generator.seed(), config.data.clock}, prompts);
  const GeneratedFile result{prompts.size(), prompts.skipped(), done, generator.seed()};
  if (done == prompts.size()) {
    note("{} is complete already. To generate it again, pass --overwrite.", out.string());
    return result;
  }
  if (done > 0) note("resuming after record {} of {}", done, prompts.size());

  ReplyCounts counts;
  const auto write = [&](const PromptRecord& prompt, std::span<const Rollout> rollouts) {
    std::vector<Reply> replies;
    for (const Rollout& rollout : rollouts) counts.add(replies.emplace_back(rollout.reply));
    file.append(prompt, replies);
  };
  generator.run(*model, write, done);
  file.sync();
  if (const std::string warning = counts.warning(config.generation.max_tokens); !warning.empty())
    log_line(warning);
  return result;
}

}  // namespace weft
