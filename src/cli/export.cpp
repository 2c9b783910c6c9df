#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/error.h"
#include "core/stop_signals.h"
#include "formats/gguf_blocks.h"
#include "formats/value_range.h"
#include "pretrained/gguf/writer.h"
#include "pretrained/llmc.h"
#include "pretrained/merging.h"
#include "pretrained/model_writer.h"
#include "pretrained/modelfile.h"
#include "pretrained/rounding.h"
#include "session/model_card.h"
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
    options["--quantize"].help = "Round the base first; auto is as an adapter was trained";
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
                    {"q8_0", kQ8_0},
                    {"q6_k", kQ6_K},
                    {"q5_k_m", kQ5_K},
                    {"q4_k_m", kQ4_K}},
                   "The weights' type; those that begin with q are for gguf");
    options.add("--no-merge", &no_merge_,
                "In gguf, write only the adapter, for llama.cpp's --lora");
    options.add("--modelfile", &modelfile_, "With gguf, also write this file for `ollama create`");
    options.add("--overwrite", &overwrite_, "Replace a model that is at --out");
  }

  int run() override {
    format_ = format_.value_or(format_for(out_));
    const bool is_quantized = block_format_of(precision_) != nullptr;
    if (is_quantized && format_ != Format::kGguf) refuse("this --precision needs --format gguf.");
    if ((no_merge_ || !modelfile_.empty()) && format_ != Format::kGguf)
      refuse("--no-merge and --modelfile need --format gguf.");
    if (no_merge_ && (is_quantized || !modelfile_.empty()))
      refuse("--no-merge takes a --precision of fp32, fp16 or bf16, and no --modelfile.");
    ModelFiles files = open_files(config_.model, Need::kWeights);
    require_free(files);
    if (no_merge_ && files.lora.rank == 0)
      refuse("{} has no adapter. Leave --no-merge out.", config_.model.name);
    const std::string modelfile =
        modelfile_.empty() ? "" : ollama_modelfile(files, out_as_modelfile_sees_it());
    const RegionSource stored = files.read_weights();
    if (no_merge_) {
      write_gguf_adapter(out_, files, stored, precision_);
    } else {
      write_merged(files, stored);
    }
    if (!modelfile.empty()) write_file(modelfile_, modelfile);
    print({{"out", out_}}, out_);
    return 0;
  }

 private:
  Path out_as_modelfile_sees_it() const {
    namespace fs = std::filesystem;
    return "." / fs::relative(fs::absolute(out_), fs::absolute(modelfile_).parent_path());
  }

  void write_merged(ModelFiles& files, const RegionSource& stored) const {
    const DType dtype = dtype_before_writing(precision_);
    const Lora lora = std::exchange(files.lora, {});
    const RegionSource sums = merge_adapter(stored, files.config, lora);
    std::vector<Weight> weights = list_weights(files.config, {}, false);
    const RegionSource merged = checked(sums, weights, dtype);
    const StopSignals signals;
    if (format_ == Format::kHf) {
      publish_model(out_, files, merged, dtype, 0);
      carry_model_card(config_.model.name, out_);
    } else if (format_ == Format::kGguf) {
      write_gguf_model(out_, files, merged, precision_);
    } else {
      if (dtype == DType::kF16) refuse("llm.c's format has no fp16. Use fp32 or bf16.");
      write_llmc_model(out_, files.config, rounded_keeping_updates(merged, weights, dtype, 0),
                       dtype);
    }
  }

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
    if (!overwrite_ && std::filesystem::exists(modelfile_))
      refuse("{} is there already. Choose another --modelfile, or pass --overwrite.", modelfile_);
    if (Path(modelfile_).lexically_normal() == Path(out_).lexically_normal())
      refuse("--modelfile and --out are the same file. Change one.");
  }

  JobConfig config_;
  std::string out_, modelfile_;
  std::optional<Format> format_;
  GgufType precision_ = GgufType::kF32;
  bool overwrite_ = false, no_merge_ = false;
};

}  // namespace

std::unique_ptr<Command> export_command() { return std::make_unique<Export>(); }

}  // namespace weft::cli
