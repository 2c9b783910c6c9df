#include "backends/trace/compare.h"

#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/error.h"

namespace weft::cli {
namespace {

class Compare : public Command {
 public:
  void declare(Options& options) override {
    options.add("A", &a_, "A folder that --dump wrote, or any folder of .npy files").required();
    options.add("B", &b_, "Another").required();
    options
        .add("--tolerance", &tolerance_,
             "Of a tensor's largest value (default: 1e-4, or 0.05 with bf16)")
        .within(0);
  }

  int run() override {
    const trace::Comparison comparison = trace::compare_dumps(a_, b_, tolerance_);
    std::string text = fmt::format("{:>9} {:>9}  tensor\n", "absolute", "relative");
    Json tensors = Json::array();
    int64_t mismatches = 0;
    for (const auto& [name, absolute, relative, fault] : comparison.tensors) {
      text += fmt::format("{:9.2e} {:9.2e}  {}{}{}\n", absolute, relative, name,
                          fault.empty() ? "" : "  MISMATCH: ", fault);
      tensors.push_back({{"name", name},
                         {"absolute", absolute},
                         {"relative", relative},
                         {"fault", fault.empty() ? Json() : Json(fault)}});
      mismatches += fault.empty() ? 0 : 1;
    }
    const trace::Difference* first = comparison.first_mismatch();
    text += first == nullptr
                ? fmt::format("All {} tensors agree to {}.", tensors.size(), comparison.tolerance)
                : fmt::format("{} of {} tensors differ. The first is {}: {}.", mismatches,
                              tensors.size(), first->name, first->fault);
    print({{"first_mismatch", first == nullptr ? Json() : Json(first->name)},
           {"mismatches", mismatches},
           {"tolerance", comparison.tolerance},
           {"tensors", tensors}},
          text);
    return first == nullptr ? 0 : 1;
  }

 private:
  std::string a_, b_;
  std::optional<double> tolerance_;
};

}  // namespace

std::unique_ptr<Command> compare_command() { return std::make_unique<Compare>(); }

}  // namespace weft::cli
