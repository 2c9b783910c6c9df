#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/error.h"
#include "core/stop_signals.h"
#include "formats/value_range.h"
#include "pretrained/gguf/writer.h"
#include "pretrained/llmc.h"
#include "pretrained/merging.h"
#include "pretrained/model_writer.h"
#include "pretrained/rounding.h"
#include "session/model_setup.h"

namespace weft::cli {
namespace {

enum class Format : uint8_t { kHf, kGguf, kLlmc };

Format format_for(const Path& out) {
  if (out.extension() == ".gguf") return Format::kGguf;
  return out.extension() == ".bin" ? Format::kLlmc : Format::kHf;
}

// The same weights, checked as they are read. A failure there leaves --out as it was.
RegionSource checked(const RegionSource& source, const std::vector<Weight>& weights, DType dtype) {
  RegionSource result;
  for (const Weight& weight : weights) {
    result.add(weight.whole(), [&source, weight, dtype] {
      if (StopSignals::requested()) fail("stopped by a signal, so nothing was written.");
      Tensor values = source.read(weight.whole(), DType::kF32);
      if (dtype == DType::kF16)
        require_within(kLargestHalf, std::span(values.data<float>(), values.size()), weight.name);
      return values;
    });
  }
  return result;
}

class Export : public Command {
 public:
  void declare(Options& options) override {
    options.take(job_options(config_), {"--model", "--base", "--quantize"});
    options["--quantize"].help = "Round the base to NF4 first; auto is as an adapter was trained";
    options.add("--out", &out_, "The folder (hf) or file to write").required();
    options.choice("--format", &format_,
                   {{"auto", std::nullopt},
                    {"hf", Format::kHf},
                    {"gguf", Format::kGguf},
                    {"llmc", Format::kLlmc}},
                   "What to write; auto is gguf for a .gguf, llmc for a .bin, and else hf");
    using enum GgufType;
    options.choice("--precision", &precision_,
                   {{"fp32", kF32},
                    {"f32", kF32},
                    {"fp16", kF16},
                    {"f16", kF16},
                    {"bf16", kBF16},
                    {"q8_0", kQ8_0}},
                   "The weights' type; q8_0 is for gguf");
    options.add("--overwrite", &overwrite_, "Replace a model that is at --out");
  }

  int run() override {
    format_ = format_.value_or(format_for(out_));
    if (precision_ == GgufType::kQ8_0 && format_ != Format::kGguf)
      refuse("--precision q8_0 needs --format gguf.");
    const DType dtype = dtype_before_writing(precision_);
    ModelFiles files = open_files(config_.model, Need::kWeights);
    require_free(files);
    const RegionSource stored = files.read_weights();
    const Lora lora = std::exchange(files.lora, {});
    const RegionSource sums = merge_adapter(stored, files.config, lora);
    std::vector<Weight> weights = list_weights(files.config, {}, false);
    const RegionSource merged = checked(sums, weights, dtype);
    const StopSignals signals;
    if (format_ == Format::kHf) {
      publish_model(out_, files, merged, dtype, 0);
    } else if (format_ == Format::kGguf) {
      write_gguf_model(out_, files, merged, precision_);
    } else {
      if (dtype == DType::kF16) refuse("llm.c's format has no fp16. Use fp32 or bf16.");
      write_llmc_model(out_, files.config, rounded_keeping_updates(merged, weights, dtype, 0),
                       dtype);
    }
    print({{"out", out_}}, out_);
    return 0;
  }

 private:
  void require_free(const ModelFiles& files) const {
    for (const Path& source : {files.path, files.adapter_folder, files.checkpoint}) {
      if (std::error_code missing; std::filesystem::equivalent(source, out_, missing)) {
        refuse("--out {} is the model itself. Choose another.", out_);
      }
    }
    if (format_ != Format::kHf && std::filesystem::is_directory(out_))
      refuse("--out {} is a folder, and this format is one file. Give the file's name.", out_);
    if (format_ != Format::kHf && Path(out_).extension() == ".safetensors")
      refuse("--out {} is the name of another format. Choose another.", out_);
    if (!overwrite_ && (!model_files_in(out_).empty() || std::filesystem::is_regular_file(out_))) {
      refuse("{} already holds something. Choose another --out, or pass --overwrite.", out_);
    }
  }

  JobConfig config_;
  std::string out_;
  std::optional<Format> format_;
  GgufType precision_ = GgufType::kF32;
  bool overwrite_ = false;
};

}  // namespace

std::unique_ptr<Command> export_command() { return std::make_unique<Export>(); }

}  // namespace weft::cli
