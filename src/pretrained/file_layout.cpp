#include "pretrained/file_layout.h"

#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace weft {
namespace {

// Mixtral's mixture and Granite's router each have one name in memory and one in published files.
constexpr std::pair<std::string_view, std::string_view> kOtherSpellings[] = {
    {".router.layer.", ".router."}, {".block_sparse_moe.", ".mlp."}};

// In the order of ExpertLayout.
constexpr std::string_view kExpertLayouts[] = {"separate", "joined", "alternating", "granite"};

// The parts of a name such as model.layers.0.mlp.experts.7.up_proj.weight.
struct ExpertName {
  enum Role : uint8_t { kGate, kUp, kDown };

  static std::optional<ExpertName> of(const std::string& name) {
    constexpr std::string_view kExperts = ".experts.";
    const size_t at = name.rfind(kExperts);
    if (at == std::string::npos) return {};
    ExpertName parts{name.substr(0, at)};
    const char* end = name.data() + name.size();
    const auto number = std::from_chars(name.data() + at + kExperts.size(), end, parts.expert);
    if (number.ec != std::errc()) return {};
    const std::string_view rest(number.ptr, end);
    if (rest.starts_with(".up_proj.") || rest.starts_with(".w3.")) parts.role = kUp;
    if (rest.starts_with(".down_proj.") || rest.starts_with(".w2.")) parts.role = kDown;
    return parts;
  }

  std::string mixture;  // model.layers.0.mlp
  int64_t expert = 0;
  Role role = kGate;
};

// A weight's place in a tensor of the files.
struct FileSlot {
  std::string tensor;
  std::vector<int64_t> shape;  // If joined, [experts, outputs, inputs] or [experts, outputs].
  bool is_transposed = false;  // The files have the last two dimensions the other way round.
  bool is_joined = false;
  int64_t expert = 0;
  int64_t first = 0, step = 1;  // Which of the expert's outputs are this weight's.

  std::vector<int64_t> stored_shape() const {
    std::vector<int64_t> stored = shape;
    if (is_transposed) std::swap(stored.back(), stored[stored.size() - 2]);
    return stored;
  }
};

class FileSlots {
 public:
  FileSlots(const std::vector<Weight>& weights, FileLayout layout) : layout_(std::move(layout)) {
    for (const Weight& weight : weights) {
      const auto name = ExpertName::of(weight.name);
      if (!name) continue;
      experts_ = std::max(experts_, name->expert + 1);
      has_gates_ |= name->role == ExpertName::kGate;
    }
  }

  FileSlot of(const Weight& weight) const {
    const auto name = ExpertName::of(weight.name);
    if (name && layout_.experts != ExpertLayout::kSeparate) return joined(weight, *name);
    return {layout_.stored_name(weight.name),
            weight.is_transposed() ? std::vector{weight.rows, weight.cols} : weight.stored_shape(),
            weight.is_transposed()};
  }

 private:
  FileSlot joined(const Weight& weight, const ExpertName& name) const {
    const bool is_down = name.role == ExpertName::kDown, is_paired = has_gates_ && !is_down;
    const bool alternates = layout_.experts == ExpertLayout::kAlternating;
    std::string tensor = name.mixture;
    if (layout_.experts == ExpertLayout::kGranite) {
      tensor += is_down ? ".output_linear.weight" : ".input_linear.weight";
    } else {
      tensor += is_down ? ".experts.down_proj"
                        : (is_paired ? ".experts.gate_up_proj" : ".experts.up_proj");
    }
    if (weight.is_vector()) tensor += "_bias";

    const int64_t outputs = weight.is_vector() ? weight.cols : weight.rows;
    FileSlot slot{.tensor = layout_.stored_name(tensor),
                  .shape = {experts_, is_paired ? 2 * outputs : outputs},
                  .is_transposed = alternates && !weight.is_vector(),
                  .is_joined = true,
                  .expert = name.expert};
    if (!weight.is_vector()) slot.shape.push_back(weight.cols);
    if (is_paired && name.role == ExpertName::kUp) slot.first = alternates ? 1 : outputs;
    if (is_paired && alternates) slot.step = 2;
    return slot;
  }

  FileLayout layout_;
  int64_t experts_ = 0;
  bool has_gates_ = false;
};

Tensor read_slot(const PlainTensor& tensor, const FileSlot& slot, bool is_vector,
                 const Region& part) {
  const auto span = [&](int64_t outputs) { return (outputs - 1) * slot.step + 1; };
  if (is_vector) {
    const int64_t first = slot.first + part.col * slot.step;
    Tensor row = tensor.read({slot.expert, first, 1, span(part.cols)});
    if (slot.step == 1) return row;
    return transposed(every_nth_row(row.reshape(row.cols, 1), slot.step), row.dtype);
  }
  const int64_t above = slot.is_joined ? slot.expert * tensor.shape[1] : 0;
  const int64_t first = slot.first + part.row * slot.step;
  if (!slot.is_transposed)
    return tensor.read({above + first, part.col, part.rows, part.cols, slot.step});
  const Tensor columns = tensor.read({above + part.col, first, part.cols, span(part.rows)});
  return every_nth_row(transposed(columns, columns.dtype), slot.step);
}

// A packed weight of `rows` rows, in a tensor that joins the experts.
FetchPacked one_expert_of(std::shared_ptr<const PlainTensor> joined, const FileSlot& slot,
                          int64_t rows) {
  return [tensor = std::move(joined), slot, rows] {
    auto own = std::make_shared<PackedMatrix>(*tensor->packed());
    own->rows = rows;
    own->first_row = slot.expert * tensor->shape[1] + slot.first;
    own->row_step = slot.step;
    return own;
  };
}

using Members = std::vector<std::pair<Weight, FileSlot>>;

// One expert's part of a joined tensor, as the files have it.
Tensor join(const RegionSource& source, const Members& members, DType dtype) {
  const FileSlot& any = members.front().second;
  Tensor all = Tensor::on_host(dtype, any.shape[1], any.shape.size() > 2 ? any.shape[2] : 1);
  for (const auto& [weight, slot] : members) {
    const int64_t outputs = weight.rows * weight.cols / all.cols;
    const Tensor own = all.slice_rows(slot.first, (outputs - 1) * slot.step + 1);
    convert_on_host(source.read(weight.whole(), dtype).reshape(outputs, all.cols),
                    every_nth_row(own, slot.step));
  }
  return any.is_transposed ? transposed(all, dtype) : all;
}

}  // namespace

FileLayout FileLayout::usual(const ModelConfig& config) {
  const std::string& body = config.names.body;
  return {body, config.published_body.value_or(body), config.expert_layout};
}

FileLayout FileLayout::of(const PlainTensors& tensors, const std::vector<Weight>& weights,
                          const ModelConfig& config) {
  using enum ExpertLayout;
  FileLayout layout = usual(config);

  // The files of a model without a head have no prefix.
  std::vector<std::string_view> bodies = {layout.model_body, ""};
  bodies.insert(bodies.begin() + 1, std::begin(kKnownBodies), std::end(kKnownBodies));
  const auto body = std::ranges::find_if(bodies, [&](std::string_view prefix) {
    return tensors.contains(fmt::format("{}{}.weight", prefix, config.names.final_norm));
  });
  if (body != bodies.end()) layout.body = *body;

  for (const auto& [part, other] : kOtherSpellings) {
    FileLayout trial = layout;
    trial.renamed.emplace_back(part);
    const auto is_found_so = [&](const Weight& weight) {
      return !tensors.contains(layout.stored_name(weight.name)) &&
             tensors.contains(trial.stored_name(weight.name));
    };
    if (std::ranges::any_of(weights, is_found_so)) layout = trial;
  }

  const auto expert = std::ranges::find_if(
      weights, [](const Weight& weight) { return ExpertName::of(weight.name).has_value(); });
  if (expert == weights.end()) return layout;
  // Two layouts have the same names, and may have the same shapes. Only the family tells them
  // apart.
  for (const ExpertLayout experts :
       {kSeparate, config.expert_layout == kAlternating ? kAlternating : kJoined, kGranite}) {
    FileLayout trial = layout;
    trial.experts = experts;
    if (tensors.contains(FileSlots(weights, trial).of(*expert).tensor)) return trial;
  }
  return layout;
}

FileLayout FileLayout::from_json(const Settings& json, const ModelConfig& config) {
  const auto* experts = std::ranges::find(kExpertLayouts, json.text("experts"));
  if (experts == std::end(kExpertLayouts)) json.reject("experts", "so use a newer weft");
  return {config.names.body, json.text("body"),
          static_cast<ExpertLayout>(experts - std::begin(kExpertLayouts)), json.texts("renamed")};
}

Json FileLayout::to_json() const {
  return {
      {"body", body}, {"experts", kExpertLayouts[static_cast<int>(experts)]}, {"renamed", renamed}};
}

// A class loads what it saves, and what it has in memory, where experts are always joined.
FileLayout FileLayout::loadable(const ModelConfig& config) const {
  const FileLayout saved = usual(config);
  FileLayout layout = *this;
  if (body != model_body) layout.body = saved.body;
  if (experts == ExpertLayout::kSeparate || experts == ExpertLayout::kGranite)
    layout.experts = saved.experts;
  if (layout.experts != experts) layout.renamed.clear();
  return layout;
}

std::string FileLayout::stored_name(std::string name) const {
  for (const auto& [part, other] : kOtherSpellings) {
    const size_t at = std::ranges::count(renamed, part) > 0 ? name.find(part) : std::string::npos;
    if (at != std::string::npos) name.replace(at, part.size(), other);
  }
  if (name.starts_with(model_body)) return body + name.substr(model_body.size());
  return body == kKnownBodies[1] ? std::string(kWholeModel) + name : name;
}

void take_weights(RegionSource& source, PlainTensors& tensors, const std::vector<Weight>& weights,
                  const FileLayout& layout, const Path& place) {
  const FileSlots slots(weights, layout);
  std::map<std::string, std::shared_ptr<const PlainTensor>> taken;
  for (const Weight& weight : weights) {
    FileSlot slot = slots.of(weight);
    std::shared_ptr<const PlainTensor>& tensor = taken[slot.tensor];
    if (auto entry = tensors.extract(slot.tensor))
      tensor = std::make_shared<const PlainTensor>(std::move(entry.mapped()));
    if (!tensor) {
      refuse(
          "{} has no tensor `{}`, which its configuration calls for. The two don't belong "
          "together.",
          place.string(), slot.tensor);
    }
    const StoredTensor& stored = tensor->stored;
    if (tensor->packed) slot.is_transposed = false;
    if (tensor->shape != slot.stored_shape()) {
      refuse("{}: `{}` has the shape [{}], and the configuration calls for [{}].",
             stored.file.string(), stored.name, fmt::join(tensor->shape, ", "),
             fmt::join(slot.stored_shape(), ", "));
    }
    if (!tensor->packed && stored.tensor().dtype == DType::kI32) {
      refuse("{}: `{}` holds integers, and weights are fp32, fp16 or bf16.", stored.file.string(),
             stored.name);
    }
    if (tensor->packed && !weight.is_vector()) {
      source.add_packed(weight.whole(), tensor->packing,
                        slot.is_joined ? one_expert_of(tensor, slot, weight.rows) : tensor->packed);
      continue;
    }
    source.add_in_parts(weight.whole(),
                        [tensor, slot, is_vector = weight.is_vector()](const Region& part) {
                          return read_slot(*tensor, slot, is_vector, part);
                        });
  }
}

std::vector<TensorToWrite> to_write(const RegionSource& source, const std::vector<Weight>& weights,
                                    const FileLayout& layout, DType dtype) {
  const FileSlots slots(weights, layout);
  std::vector<TensorToWrite> tensors;
  std::map<std::string, std::shared_ptr<std::vector<Members>>> joined;  // For each expert.
  for (const Weight& weight : weights) {
    const FileSlot slot = slots.of(weight);
    const DType type = weight.stays_fp32 ? DType::kF32 : dtype;
    if (!slot.is_joined) {
      tensors.emplace_back(slot.tensor, type, slot.stored_shape(), [weight, &source, type] {
        const Tensor values = source.read(weight.whole(), type);
        return weight.is_transposed() ? transposed(values, type) : values;
      });
      continue;
    }
    std::shared_ptr<std::vector<Members>>& experts = joined[slot.tensor];
    if (!experts) {
      experts = std::make_shared<std::vector<Members>>(slot.shape[0]);
      tensors.emplace_back(
          slot.tensor, type, slot.stored_shape(), slot.shape[0],
          [experts, &source, type](int64_t e) { return join(source, (*experts)[e], type); });
    }
    (*experts)[slot.expert].emplace_back(weight, slot);
  }
  return tensors;
}

}  // namespace weft
