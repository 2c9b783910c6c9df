#include "pretrained/llmc.h"

#include <array>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "model/blocks.h"

namespace weft {
namespace {

constexpr int32_t kMagic = 20240326;
constexpr int32_t kFp32Version = 3;
constexpr int32_t kBf16Version = 5;

struct Header {
  int32_t magic, version, positions, vocab, layers, heads, width, padded_vocab;
  std::array<int32_t, 248> unused;

  DType dtype() const { return version == kFp32Version ? DType::kF32 : DType::kBF16; }
};

Header read_header(const MappedFile& mapped, const Path& file) {
  Header header{};
  if (mapped.bytes().size() >= sizeof header)
    std::memcpy(&header, mapped.bytes().data(), sizeof header);
  if (header.magic != kMagic) {
    refuse("{} is not an llm.c model. For a Hugging Face model, name its folder.", file.string());
  }
  if (header.version != kFp32Version && header.version != kBf16Version) {
    refuse("{} is of llm.c's version {}, and weft reads 3 (fp32) and 5 (bf16).", file.string(),
           header.version);
  }
  if (header.padded_vocab < header.vocab) {
    refuse("{}: the padded vocabulary, {}, is less than the vocabulary.", file.string(),
           header.padded_vocab);
  }
  return header;
}

// The file's tensors in order. The embedding's padding is a region with no name.
std::vector<Region> contents(const ModelConfig& c, int64_t padded_vocab) {
  const ModelNames& n = c.names;
  const StandardBlock& block = *c.layers[0].as<StandardBlock>();
  std::vector<Region> all = {{n.body + n.embedding + ".weight", 0, 0, c.vocab, c.width},
                             {"", 0, 0, padded_vocab - c.vocab, c.width},
                             {n.body + n.positions + ".weight", 0, 0, c.max_positions, c.width}};
  const auto add = [&](const std::string& name, int64_t rows, int64_t cols) {
    for (size_t i = 0; i < c.layers.size(); ++i) {
      all.push_back({fmt::format("{}{}.{}.{}", n.body, n.blocks, i, name), 0, 0, rows, cols});
    }
  };
  const auto add_module = [&](const std::string& name, int64_t rows, int64_t cols) {
    add(name + ".weight", rows, cols);
    add(name + ".bias", 1, rows == 1 ? cols : rows);
  };
  add_module(block.attention_norm_name, 1, c.width);
  add_module(block.attention.names.qkv[0], 3 * c.width, c.width);
  add_module(block.attention.names.out, c.width, c.width);
  add_module(block.mlp_norm_name, 1, c.width);
  add_module(block.mlp.names.up[0], block.mlp.intermediate, c.width);
  add_module(block.mlp.names.down, c.width, block.mlp.intermediate);
  for (const char* part : {".weight", ".bias"})
    all.push_back({n.body + n.final_norm + part, 0, 0, 1, c.width});
  return all;
}

Json config_of(const Header& header) {
  const int32_t end = header.vocab - 1;
  return {{"architectures", Json::array({"GPT2LMHeadModel"})},
          {"model_type", "gpt2"},
          {"n_positions", header.positions},
          {"vocab_size", header.vocab},
          {"n_layer", header.layers},
          {"n_head", header.heads},
          {"n_embd", header.width},
          {"bos_token_id", end},
          {"eos_token_id", end}};
}

}  // namespace

Settings read_llmc_config(const Path& file) {
  return {config_of(read_header(MappedFile(file), file)), file};
}

RegionSource read_llmc_weights(const Path& file, const ModelConfig& config) {
  const MappedFile mapped(file);
  const Header header = read_header(mapped, file);
  RegionSource source;
  int64_t offset = sizeof header;
  for (const Region& region : contents(config, header.padded_vocab)) {
    const int64_t bytes = region.size() * size_of(header.dtype());
    if (bytes > std::ssize(mapped.bytes()) - offset) {
      refuse("{} is cut short: it ends inside `{}`. Download or export it again.", file.string(),
             region.name);
    }
    source.add(region, [values = Tensor::over(mapped.memory_at(offset), header.dtype(), region.rows,
                                              region.cols)] { return values; });
    offset += bytes;
  }
  if (offset != std::ssize(mapped.bytes())) {
    refuse("{} has {} bytes, and its header describes {}.", file.string(), mapped.bytes().size(),
           offset);
  }
  return source;
}

void write_llmc_model(const Path& file, const ModelConfig& c, const RegionSource& weights,
                      DType dtype) {
  const auto field = [](int64_t value) { return static_cast<int32_t>(value); };
  const auto* block = c.layers[0].as<StandardBlock>();
  const Header header{kMagic,
                      dtype == DType::kF32 ? kFp32Version : kBf16Version,
                      field(c.max_positions),
                      field(c.vocab),
                      field(std::ssize(c.layers)),
                      field(block != nullptr ? block->attention.heads : 0),
                      field(c.width),
                      field(round_up(c.vocab, 128))};
  if (c.family != "gpt2" || !computes_alike(c, read_config({config_of(header), file}))) {
    refuse(
        "llm.c's format holds GPT-2 with its standard settings, and this is another {} model. Use "
        "--format hf.",
        c.family);
  }
  AtomicFile out(file);
  out.write(bytes_of(std::span(&header, 1)));
  for (const Region& region : contents(c, header.padded_vocab)) {
    if (region.name.empty()) {
      out.write(std::string(region.size() * size_of(header.dtype()), '\0'));
    } else {
      out.write(bytes_of(weights.read(region, header.dtype())));
    }
  }
  out.commit();
}

}  // namespace weft
