#include "pretrained/llama_cpp.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/log.h"
#include "model/blocks.h"
#include "pretrained/rounding.h"
#include "text/gguf_tokenizer.h"

namespace weft {
namespace {

std::string architecture_of(const ModelConfig& c) {
  if (c.family == "mistral" || c.family == "mixtral") return "llama";
  std::string name = c.family;
  std::erase(name, '_');
  return name;
}

// Only for a model that has passed require_same_arithmetic().
const StandardBlock& block_of(const LayerSpec& layer) { return *layer.as<StandardBlock>(); }

// llama.cpp fixes, for each architecture, much that config.json may choose.
void require_same_arithmetic(const ModelFiles& model, const std::string& architecture) {
  const ModelConfig& c = model.config;
  const auto require = [&](bool holds, std::string_view what) {
    if (holds) return;
    refuse("{}: llama.cpp's {} has no {}, so this model can't be a GGUF. Use --format hf.",
           model.path.string(), architecture, what);
  };
  for (const LayerSpec& layer : c.layers) {
    if (layer.as<StandardBlock>() == nullptr) {
      refuse(
          "{}: weft writes no GGUF of a {} model. Use --format hf, and llama.cpp's "
          "convert_hf_to_gguf.py.",
          model.path.string(), c.family);
    }
    const StandardBlock& block = block_of(layer);
    const AttentionSpec& a = block.attention;
    const bool has_experts = block.experts.router.routing.experts > 0;
    using enum ops::Nonlinearity;
    require(block.mlp.activation == (architecture == "gpt2" ? kGeluTanh : kSilu),
            "such activation");
    require(a.scale == static_cast<float>(1 / std::sqrt(a.head_dim)) && !a.scales_by_layer,
            "such scaling of attention");
    require(block.is_sparse == has_experts, "dense layers among its experts");
    require(!has_experts || block.experts.router.normalize == (architecture != "qwen2moe"),
            "such norm_topk_prob");
    require(!a.qk_norm || !a.qkv_bias, "attention_bias");
    require(!architecture.starts_with("qwen2") || a.heads * a.head_dim == c.width,
            "head_dim of its own");
    if (!a.rope) continue;
    require(a.rope->scaling != "llama3" || architecture == "llama", "llama3 RoPE scaling");
    require(a.rope->scaling != "yarn" || a.rope->is_usual_yarn, "YaRN with such parameters");
  }
}

// These architectures have no sliding window, and need none in a text that fits inside it.
int64_t context_of(const ModelConfig& c) {
  int64_t context = c.max_positions;
  for (const LayerSpec& layer : c.layers) {
    if (const int64_t window = block_of(layer).attention.window; window > 0)
      context = std::min(context, window);
  }
  if (context < c.max_positions) {
    note("warning: llama.cpp won't slide this model's window, so its context is set to {} tokens",
         context);
  }
  return context;
}

GgufMetadata describe(const ModelConfig& c, const std::string& architecture) {
  GgufMetadata metadata = {{"general.architecture", architecture}};
  const auto set = [&](const char* key, GgufValue value) {
    metadata[architecture + "." + key] = std::move(value);
  };
  const auto set_count = [&](const char* key, int64_t count) {
    if (count > 0) set(key, static_cast<uint32_t>(count));
  };
  const StandardBlock& block = block_of(c.layers[0]);
  const AttentionSpec& a = block.attention;
  const ExpertsSpec& experts = block.experts;
  set_count("context_length", context_of(c));
  set_count("block_count", std::ssize(c.layers));
  set_count("embedding_length", c.width);
  set_count("feed_forward_length", block.mlp.intermediate);
  set_count("attention.head_count", a.heads);
  set_count("attention.head_count_kv", a.kv_heads);
  set_count("attention.key_length", a.head_dim);
  set_count("attention.value_length", a.head_dim);
  set_count("expert_count", experts.router.routing.experts);
  set_count("expert_used_count", experts.router.routing.chosen);
  set_count("expert_feed_forward_length", experts.expert.intermediate);
  set_count("expert_shared_feed_forward_length", experts.shared ? experts.shared->intermediate : 0);
  set(block.norm.kind == ops::NormKind::kRms ? "attention.layer_norm_rms_epsilon"
                                             : "attention.layer_norm_epsilon",
      block.norm.eps);
  if (!a.rope) return metadata;
  const RopeConfig& rope = *a.rope;
  set_count("rope.dimension_count", a.head_dim);
  set("rope.freq_base", rope.theta);
  if (rope.scaling == "linear" || rope.scaling == "yarn") {
    set("rope.scaling.type", rope.scaling);
    set("rope.scaling.factor", rope.factor);
  }
  if (rope.scaling == "yarn")
    set_count("rope.scaling.original_context_length", rope.trained_positions);
  return metadata;
}

// Transformers rotates feature i of a head with feature i + half, and llama.cpp's llama rotates
// neighbours. `features` has a row for each.
Tensor with_pairs_adjacent(const Tensor& features, int64_t head_dim) {
  Tensor result = Tensor::on_host(DType::kF32, features.rows, features.cols);
  for (int64_t to = 0; to < features.rows; ++to) {
    const int64_t i = to % head_dim;
    const int64_t from = to - i + i / 2 + i % 2 * (head_dim / 2);
    std::copy_n(features.row<float>(from), features.cols, result.row<float>(to));
  }
  return result;
}

// What llama.cpp divides each unscaled frequency by.
Tensor rope_divisors(const RopeConfig& rope) {
  const int64_t pairs = std::ssize(rope.frequencies);
  Tensor divisors = Tensor::on_host(DType::kF32, 1, pairs);
  for (int64_t i = 0; i < pairs; ++i) {
    divisors.data<float>()[i] = static_cast<float>(
        std::pow(rope.theta, -static_cast<double>(i) / pairs) / rope.frequencies[i]);
  }
  return divisors;
}

class TensorList {
 public:
  TensorList(const ModelConfig& config, const RegionSource& source, GgufType type)
      : config_(config), block_(block_of(config.layers[0])), source_(source), type_(type) {
    const std::vector<Weight> weights = list_weights(config, {}, false);
    for (const Weight& weight : weights) weights_[weight.name] = weight;
    rounded_ = rounded_keeping_updates(source, weights, dtype_before_writing(type), 0);
    const ModelNames& n = config.names;
    add("token_embd", n.body + n.embedding, {});
    add("position_embd", n.body + n.positions, {.exact = true});
    for (size_t i = 0; i < config.layers.size(); ++i)
      add_block(fmt::format("blk.{}.", i), fmt::format("{}{}.{}.", n.body, n.blocks, i));
    add("output_norm", n.body + n.final_norm, {});
    // Where there is no head, llama.cpp uses the embedding, but not in every mixture.
    add("output", config.tied && block_.is_sparse ? n.body + n.embedding : n.head, {});
    const std::optional<RopeConfig>& rope = block_.attention.rope;
    if (!rope || rope->scaling != "llama3") return;
    tensors.push_back(
        {"rope_freqs.weight", GgufType::kF32, {std::ssize(rope->frequencies)}, {[scaled = *rope] {
           return rope_divisors(scaled);
         }}});
  }

  std::vector<GgufTensor> tensors;

 private:
  struct Form {
    bool exact = false;    // In fp32, as vectors always are.
    bool rotated = false;  // Its outputs are rotated in adjacent pairs.
  };

  void add_block(const std::string& to, const std::string& from) {
    const AttentionSpec::Names& n = block_.attention.names;
    const Form query_or_key{.rotated = architecture_of(config_) == "llama"};
    add(to + "attn_norm", from + block_.attention_norm_name, {});
    if (n.qkv.size() == 1) {
      add(to + "attn_qkv", from + n.qkv[0], {});
    } else {
      add(to + "attn_q", from + n.qkv[0], query_or_key);
      add(to + "attn_k", from + n.qkv[1], query_or_key);
      add(to + "attn_v", from + n.qkv[2], {});
    }
    add(to + "attn_q_norm", from + n.q_norm, {});
    add(to + "attn_k_norm", from + n.k_norm, {});
    add(to + "attn_output", from + n.out, {});
    add(to + "ffn_norm", from + block_.mlp_norm_name, {});
    for (const auto& [role, module] : roles(block_.mlp.names)) add(to + role, from + module, {});
    if (!block_.is_sparse) return;
    const ExpertsSpec& experts = block_.experts;
    add(to + "ffn_gate_inp", from + experts.router.name, {.exact = true});
    for (const auto& [role, module] : roles(experts.expert.names))
      add_experts(to + role + "_exps", from + experts.prefix, module);
    if (!experts.shared) return;
    add(to + "ffn_gate_inp_shexp", from + experts.shared_gate, {.exact = true});
    for (const auto& [role, module] : roles(experts.shared->names))
      add(to + role + "_shexp", from + module, {});
  }

  static std::map<std::string, std::string> roles(const MlpSpec::Names& mlp) {
    std::map<std::string, std::string> modules = {{"ffn_up", mlp.up.back()},
                                                  {"ffn_down", mlp.down}};
    if (mlp.up.size() == 2) modules["ffn_gate"] = mlp.up.front();
    return modules;
  }

  // The module's weight and bias, where it has them.
  void add(const std::string& name, const std::string& module, Form form) {
    for (const char* suffix : {".weight", ".bias"}) {
      const auto found = weights_.find(module + suffix);
      if (found == weights_.end()) continue;
      const Weight& w = found->second;
      const bool exact = form.exact || w.is_vector();
      tensors.push_back({name + suffix,
                         exact ? GgufType::kF32 : type_for(w),
                         w.rows == 1 ? std::vector{w.cols} : std::vector{w.rows, w.cols},
                         {reader_of(exact ? source_ : rounded_, w, form.rotated)}});
    }
  }

  // Stacked into [experts, outputs, inputs].
  void add_experts(const std::string& name, const std::string& experts, const std::string& module) {
    GgufTensor& stack = tensors.emplace_back(GgufTensor{.name = name + ".weight"});
    for (int64_t e = 0; e < config_.routing().experts; ++e) {
      const Weight& w = weights_.at(fmt::format("{}.{}.{}.weight", experts, e, module));
      stack.type = type_for(w);
      stack.shape = {config_.routing().experts, w.rows, w.cols};
      stack.parts.push_back(reader_of(rounded_, w, false));
    }
  }

  GgufType type_for(const Weight& matrix) const {
    if (type_ != GgufType::kQ8_0 || matrix.cols % kQ8Block == 0) return type_;
    note_once("matrices whose rows aren't whole blocks of 32 are written in fp16");
    return GgufType::kF16;
  }

  std::function<Tensor()> reader_of(const RegionSource& source, const Weight& weight,
                                    bool rotated) const {
    return [this, &source, &weight, rotated] {
      Tensor values = source.read(weight.whole(), DType::kF32);
      if (!rotated) return values;
      return with_pairs_adjacent(weight.is_vector() ? values.reshape(weight.cols, 1) : values,
                                 block_.attention.head_dim);
    };
  }

  const ModelConfig& config_;
  const StandardBlock& block_;  // The layers differ in nothing that matters here.
  const RegionSource& source_;
  RegionSource rounded_;
  GgufType type_;
  std::map<std::string, Weight> weights_;
};

}  // namespace

DType dtype_before_writing(GgufType type) {
  return type == GgufType::kBF16  ? DType::kBF16
         : type == GgufType::kF16 ? DType::kF16
                                  : DType::kF32;
}

void write_gguf_model(const Path& file, const ModelFiles& model, const RegionSource& weights,
                      GgufType type) {
  using enum GgufType;
  const std::string architecture = architecture_of(model.config);
  require_same_arithmetic(model, architecture);
  GgufMetadata metadata =
      gguf_tokenizer(model.tokenizer_folder, model.config.vocab, model.config.end_tokens);
  metadata.merge(describe(model.config, architecture));
  const std::map<GgufType, uint32_t> file_types = {{kF32, 0}, {kF16, 1}, {kQ8_0, 7}, {kBF16, 32}};
  metadata["general.file_type"] = file_types.at(type);
  metadata["general.quantization_version"] = 2U;
  // There is no general.name, since llama.cpp changes how it tokenizes for words that it finds
  // there.
  write_gguf(file, metadata, TensorList(model.config, weights, type).tensors);
}

}  // namespace weft
