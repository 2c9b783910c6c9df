#include "pretrained/merging.h"

#include <numeric>

#include "core/parallel.h"
#include "pretrained/lora_targets.h"
#include "pretrained/model_files.h"

namespace weft {
namespace {

float norm_of_row(const Tensor& matrix, int64_t row) {
  const float* values = matrix.row<float>(row);
  return static_cast<float>(
      std::sqrt(std::inner_product(values, values + matrix.cols, values, 0.0)));
}

// sum: fp32 [outputs, inputs]
void add_adapter(const Tensor& sum, const AdapterPlace& place, const RegionSource& source,
                 const Lora& lora) {
  const LoraTarget& target = *place.target;
  const int64_t rank = lora.size_of(target).rank;
  const float scale = lora.scale_of(target);
  const Tensor a = source.read(place.a(lora), DType::kF32);
  const Tensor b = source.read(place.b(lora, sum.rows), DType::kF32);
  const Tensor magnitudes =
      lora.dora ? source.read(Lora::magnitudes_of(target).whole(), DType::kF32) : Tensor();
  parallel_for(sum.rows, 16, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const std::span row(sum.row<float>(r), sum.cols);
      for (int64_t i = 0; i < rank; ++i) {
        const float factor = scale * b.row<float>(r)[i];
        for (int64_t c = 0; c < sum.cols; ++c) row[c] += factor * a.row<float>(i)[c];
      }
      const float norm = magnitudes ? norm_of_row(sum, r) : 0;
      if (norm == 0) continue;
      for (float& value : row) value *= magnitudes.data<float>()[r] / norm;
    }
  });
}

}  // namespace

std::map<std::string, AdapterPlace> places_by_weight(const ModelConfig& config, const Lora& lora) {
  std::map<std::string, AdapterPlace> places;
  for (const LoraTarget& target : adapted_targets(config, lora)) {
    const auto shared = std::make_shared<const LoraTarget>(target);
    const int64_t parts = std::ssize(target.expert_modules);
    if (parts == 0) places[target.name + ".weight"] = {shared};
    for (int64_t i = 0; i < target.count_expert_modules(); ++i) {
      places[target.expert_module(i) + ".weight"] = {shared, i / parts,
                                                     i * (target.outputs / parts)};
    }
  }
  return places;
}

Region AdapterPlace::a(const Lora& lora) const {
  const int64_t rank = lora.size_of(*target).rank;
  return {lora.a_of(*target).name, expert * rank, 0, rank, target->inputs};
}

Region AdapterPlace::b(const Lora& lora, int64_t outputs) const {
  return {lora.b_of(*target).name, first_output, 0, outputs, lora.size_of(*target).rank};
}

RegionSource merge_adapter(const RegionSource& source, const ModelConfig& config,
                           const Lora& lora) {
  std::map<std::string, AdapterPlace> places = places_by_weight(config, lora);
  RegionSource merged;
  for (const Weight& weight : list_weights(config, {}, false)) {
    const bool is_embedding = weight.name == config.embedding().name;
    merged.add(weight.whole(), [&source, &lora, weight, is_embedding, place = places[weight.name]] {
      const std::string rows = Lora::rows_name(weight.name);
      Tensor sum = source.read(weight.whole(), DType::kF32);
      if (!place.target && (weight.is_vector() || !source.has(rows))) return sum;
      sum = converted(sum, DType::kF32);  // It may have been a view of the file.
      if (place.target) {
        add_adapter(sum, place, source, lora);
        return sum;
      }
      const std::vector<int32_t>& ids = is_embedding ? lora.embedding_tokens : lora.head_tokens;
      const Tensor trained = source.read({rows, 0, 0, std::ssize(ids), sum.cols}, DType::kF32);
      for (int64_t i = 0; i < trained.rows; ++i)
        convert_on_host(trained.slice_rows(i, 1), sum.slice_rows(ids[i], 1));
      return sum;
    });
  }
  return merged;
}

void start_magnitudes(RegionSource& source, const ModelConfig& config, const Lora& lora) {
  const auto base = std::make_shared<const RegionSource>(source);
  for (const LoraTarget& target : adapted_targets(config, lora)) {
    source.add_in_parts(Lora::magnitudes_of(target).whole(), [base, target](const Region& part) {
      const Tensor rows =
          base->read({target.name + ".weight", part.col, 0, part.cols, target.inputs}, DType::kF32);
      Tensor norms = Tensor::on_host(DType::kF32, 1, rows.rows);
      parallel_for(rows.rows, 64, [&](int64_t begin, int64_t end) {
        for (int64_t r = begin; r < end; ++r) norms.data<float>()[r] = norm_of_row(rows, r);
      });
      return norms;
    });
  }
}

}  // namespace weft
