#include "pretrained/peft_weights.h"

#include "core/error.h"
#include "pretrained/lora_targets.h"
#include "pretrained/model_files.h"

namespace weft {
namespace {

std::string with_prefix(const std::string& name) { return std::string(Lora::kPrefix) + name; }

std::string without_prefix(const std::string& key) {
  return key.starts_with(Lora::kPrefix) ? key.substr(Lora::kPrefix.size()) : key;
}

PlainTensors read_adapter_tensors(const Path& folder, const ModelConfig& config) {
  PlainTensors tensors;
  for (auto& [key, tensor] : as_plain(read_safetensors(folder / kAdapterWeightsFile))) {
    const auto has = [&text = key](const char* part) {
      return text.find(part) != std::string::npos;
    };
    // Of a resized table, PEFT also writes these further copies.
    if (has(".original_module.") || has(".modules_to_save.")) continue;
    const std::string name = own_name(config, without_prefix(key));
    if (!tensors.emplace(has(".lora_") || has(".token_adapter.") ? with_prefix(name) : name, tensor)
             .second)
      refuse("{} has `{}` under two names.", tensor.stored.file.string(), name);
  }
  return tensors;
}

// The module under which PEFT's keys have this projection of the experts.
std::string wrapper_of(const LoraTarget& target, const Lora& lora) {
  const std::string experts = parent_of(target.name);
  const LoraTarget down{experts + ".down_proj", LoraTarget::Kind::kExperts};
  return target.name != down.name && lora.adapts(down) ? experts + ".base_layer" : experts;
}

// Calls visit(ours, theirs) for each value of the experts' B, with its index in each layout.
template <class Visit>
void for_each_of_b(const LoraTarget& target, int64_t rank, const ModelConfig& config,
                   const Visit& visit) {
  const int64_t parts =
      config.expert_layout == ExpertLayout::kAlternating ? std::ssize(target.expert_modules) : 1;
  const int64_t width = target.outputs / parts;
  for (int64_t o = 0; o < target.outputs; ++o) {
    const int64_t row = o % width * parts + o / width;
    for (int64_t e = 0; e < target.experts; ++e) {
      for (int64_t r = 0; r < rank; ++r)
        visit((e * target.outputs + o) * rank + r, (row * rank + r) * target.experts + e);
    }
  }
}

// Takes an adapter's tensors out of its file, one after another.
struct AdapterFile {
  Path folder;
  PlainTensors tensors;

  // fp32, with the shape of `weight`.
  std::function<Tensor()> take(const Weight& weight) {
    RegionSource one;
    take_weights(one, tensors, {weight}, {}, folder);
    return [one, weight] { return one.read(weight.whole(), DType::kF32); };
  }
};

void take_wrapped_experts(RegionSource& source, AdapterFile& file, const LoraTarget& target,
                          const ModelConfig& config, const Lora& lora) {
  const Weight a = lora.a_of(target), b = lora.b_of(target);
  const std::string wrapper = wrapper_of(target, lora);
  source.add(a.whole(), file.take({Lora::factor_name(wrapper, 'A'), a.rows, a.cols}));
  // B is read in many pieces, so it is rearranged only once.
  const Tensor theirs = file.take({Lora::factor_name(wrapper, 'B'), target.outputs, a.rows})();
  const Tensor ours = Tensor::on_host(DType::kF32, b.rows, b.cols);
  for_each_of_b(target, b.cols, config,
                [&](int64_t i, int64_t j) { ours.data<float>()[i] = theirs.data<float>()[j]; });
  source.add(b.whole(), [ours] { return Tensor(ours); });
}

// As PEFT converts them, gate's and up's A are stacked, and their B's lie along a diagonal.
void take_separate_experts(RegionSource& source, AdapterFile& file, const LoraTarget& target,
                           const Lora& lora) {
  const Weight a = lora.a_of(target), b = lora.b_of(target);
  const int64_t parts = std::ssize(target.expert_modules);
  const int64_t rank = b.cols / parts, outputs = target.outputs / parts;
  for (int64_t i = 0; i < target.count_expert_modules(); ++i) {
    const std::string module = target.expert_module(i);
    source.add({a.name, i * rank, 0, rank, a.cols},
               file.take({Lora::factor_name(module, 'A'), rank, a.cols}));
    source.add({b.name, i * outputs, 0, outputs, b.cols},
               [own = file.take({Lora::factor_name(module, 'B'), outputs, rank}), outputs, rank,
                parts, i] {
                 Tensor rows = Tensor::on_host(DType::kF32, outputs, parts * rank);
                 std::fill_n(rows.data<float>(), rows.size(), 0.0F);
                 convert_on_host(own(), rows.slice_cols(i % parts * rank, rank));
                 return rows;
               });
  }
}

bool is_untrained_factor(const std::string& name, const PlainTensors& tensors) {
  const auto b = tensors.find(name.substr(0, name.rfind(".lora_")) + ".lora_B.weight");
  return b != tensors.end() &&
         bytes_of(b->second.stored.bytes()).find_first_not_of('\0') == std::string::npos;
}

std::string tied_head(const ModelConfig& config, const Lora& lora) {
  return config.tied && lora.saves(config.embedding()) ? config.names.head + ".weight" : "";
}

}  // namespace

AdapterContents contents_of(const Path& folder, const ModelConfig& config) {
  AdapterContents contents;
  for (const auto& [name, tensor] : read_adapter_tensors(folder, config))
    contents[name] = tensor.shape.empty() ? 0 : tensor.shape[0];
  return contents;
}

AdapterContents contents_of(const RegionSource& checkpoint) {
  AdapterContents contents;
  for (const std::string& name : checkpoint.names()) contents[name] = checkpoint.rows_of(name);
  return contents;
}

RegionSource read_adapter_weights(const Path& folder, const ModelConfig& config, const Lora& lora) {
  AdapterFile file{folder, read_adapter_tensors(folder, config)};
  RegionSource source;
  for (const LoraTarget& target : adapted_targets(config, lora)) {
    if (target.kind != LoraTarget::Kind::kExperts) continue;
    if (file.tensors.contains(Lora::factor_name(wrapper_of(target, lora), 'A'))) {
      take_wrapped_experts(source, file, target, config, lora);
    } else {
      take_separate_experts(source, file, target, lora);
    }
  }

  std::vector<Weight> others = list_weights(config, lora, true);
  std::erase_if(others, [&](const Weight& weight) { return source.has(weight.name); });
  for (Weight& weight : others) {
    const bool is_table = weight.name.starts_with(parent_of(config.embedding().name)) ||
                          weight.name == config.head().name;
    const auto stored = file.tensors.find(weight.name);
    // The vocabulary may have grown since.
    if (is_table && stored != file.tensors.end() && !stored->second.shape.empty())
      weight.rows = stored->second.shape[0];
  }
  take_weights(source, file.tensors, others, {}, folder);

  const std::string path = folder / kAdapterWeightsFile;
  if (const std::string head = tied_head(config, lora); !head.empty()) {
    const Weight table{config.embedding().name, source.rows_of(config.embedding().name),
                       config.width};
    if (bytes_of(file.take({head, table.rows, table.cols})()) !=
        bytes_of(source.read(table.whole(), DType::kF32)))
      refuse("{}: the head differs from the embedding. Set ensure_weight_tying to false.", path);
  }
  // PEFT's all-linear also adapts a vision tower, which training on text leaves as it was.
  for (const auto& [name, tensor] : file.tensors) {
    if (!config.wrapper.empty() && is_untrained_factor(name, file.tensors)) continue;
    refuse(
        "{}: weft adapts the language model's linear layers and experts, and `{}` is none of "
        "those. "
        "Merge the adapter with PEFT.",
        path, tensor.stored.name);
  }
  return source;
}

void write_adapter_weights(const Path& folder, const ModelConfig& config, const Lora& lora,
                           const RegionSource& source) {
  std::vector<Weight> others = list_weights(config, lora, true);
  std::vector<TensorToWrite> tensors;
  const auto reader = [&source](const Weight& weight) {
    return [&source, weight] { return source.read(weight.whole(), DType::kF32); };
  };
  for (const LoraTarget& target : adapted_targets(config, lora)) {
    if (target.kind != LoraTarget::Kind::kExperts) continue;
    const Weight a = lora.a_of(target), b = lora.b_of(target);
    std::erase_if(others, [&](const Weight& w) { return w.name == a.name || w.name == b.name; });
    const std::string wrapper = wrapper_of(target, lora);
    tensors.emplace_back(Lora::factor_name(wrapper, 'A'), DType::kF32, a.stored_shape(), reader(a));
    tensors.emplace_back(Lora::factor_name(wrapper, 'B'), DType::kF32,
                         std::vector{target.outputs, a.rows}, [read = reader(b), target, &config] {
                           const Tensor ours = read();
                           Tensor theirs = Tensor::on_host(DType::kF32, 1, ours.size());
                           for_each_of_b(target, ours.cols, config, [&](int64_t i, int64_t j) {
                             theirs.data<float>()[j] = ours.data<float>()[i];
                           });
                           return theirs;
                         });
  }
  std::ranges::move(to_write(source, others, {}, DType::kF32), std::back_inserter(tensors));
  if (const std::string head = tied_head(config, lora); !head.empty())
    tensors.emplace_back(head, DType::kF32, config.head().stored_shape(), reader(config.head()));
  for (TensorToWrite& tensor : tensors)
    tensor.name = with_prefix(class_name(config, without_prefix(tensor.name)));
  write_safetensors(folder / kAdapterWeightsFile, tensors);
}

}  // namespace weft
