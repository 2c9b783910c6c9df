#pragma once

#include <numeric>

#include "model/builder.h"

namespace weft {

struct LinearSpec {
  // One stored module. Its outputs come in parts, such as GPT-2's q, k and v, that are each shared
  // out among the tensor-parallel ranks.
  struct Module {
    std::string name;
    std::vector<int64_t> parts;
    // The files hold the outputs in this many blocks, such as heads, each with its piece of every
    // part. The layer's result has each part whole.
    int64_t blocks = 1;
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
  bool is_router = false;    // It is no usual target of LoRA, and takes no format of fewer bits.
  bool fp32_output = false;  // Whatever the job's precision.
  Placement unsplit = Placement::kPartial;  // Of what the ranks don't divide.
  bool is_usual_target = true;              // Among --lora-targets all.

  bool is_projection() const { return routing.experts == 0 && !is_router; }
  Placement placement_if(Split along) const { return split == along ? Placement::kSplit : unsplit; }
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
    all_outputs = std::reduce(module.parts.begin(), module.parts.end());
    int64_t start = 0;  // Of the part, within a block.
    for (const int64_t part : module.parts) {
      const int64_t piece = part / module.blocks;
      const auto [first, count] = share(LinearSpec::Split::kOutputs, part);
      for (int64_t i = first; i < first + count; i += piece) {
        output_runs.emplace_back(i / piece * (all_outputs / module.blocks) + start + i % piece,
                                 std::min(piece, count));
      }
      start += piece;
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

  // Appends to `to`'s pieces this rank's entries of the bias of the module `name`.
  void add_biases(Parameter& to, const std::string& name) const {
    const Weight whole{name + ".bias", 1, all_outputs, Weight::Form::kVector};
    for (const auto& [first, count] : output_runs) to.pieces.push_back({whole, 0, first, 1, count});
  }

  int64_t all_outputs = 0, outputs = 0;
  std::vector<std::pair<int64_t, int64_t>> output_runs;  // First, count.
  int64_t first_input = 0, inputs = 0;
};

}  // namespace weft
