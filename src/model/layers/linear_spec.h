#pragma once

#include "model/builder.h"

namespace weft {

struct LinearSpec {
  // One stored module. Its outputs come in parts, such as GPT-2's q, k and v, that are each shared
  // out among the tensor-parallel ranks.
  struct Module {
    std::string name;
    std::vector<int64_t> parts;
  };
  // How the tensor-parallel ranks divide the matrix.
  enum class Split : uint8_t {
    kOutputs,  // Megatron's column-parallel layer.
    kInputs,   // Its row-parallel layer. The result is a partial sum.
    kNone,
  };

  std::vector<Module> modules;  // Stacked into one matmul.
  int64_t inputs = 0;
  Split split = Split::kNone;
  bool bias = false;
  // If there are experts, the modules are those of this rank's, one after another.
  Routing routing;
  bool is_router = false;    // It takes no adapter, and no format of fewer bits.
  bool fp32_output = false;  // Whatever the job's precision.

  bool is_projection() const { return routing.experts == 0 && !is_router; }
  Placement placement_if(Split along) const {
    return split == along ? Placement::kSplit : Placement::kPartial;
  }
};

// This rank's share of one module's outputs and inputs.
struct ModuleShare {
  ModuleShare(const LinearSpec& spec, const LinearSpec::Module& module,
              const MeshCoordinate& place) {
    const auto share = [&](LinearSpec::Split along, int64_t all) {
      const int64_t count = spec.split == along ? all / place.layout.tp : all;
      return std::pair(spec.split == along ? place.tp() * count : 0, count);
    };
    std::tie(first_input, inputs) = share(LinearSpec::Split::kInputs, spec.inputs);
    for (const int64_t part : module.parts) {
      const auto [first, count] = share(LinearSpec::Split::kOutputs, part);
      output_runs.emplace_back(all_outputs + first, count);
      all_outputs += part;
      outputs += count;
    }
  }

  // Appends to `to` this rank's rows of a weight that has one for each output.
  void add_rows(Parameter& to, const Weight& weight, int64_t col, int64_t cols) const {
    for (const auto& [first, count] : output_runs)
      to.pieces.push_back({weight, first, col, count, cols});
    to.rows += outputs;
    to.cols = cols;
  }

  int64_t all_outputs = 0, outputs = 0;
  std::vector<std::pair<int64_t, int64_t>> output_runs;  // First, count.
  int64_t first_input = 0, inputs = 0;
};

}  // namespace weft
