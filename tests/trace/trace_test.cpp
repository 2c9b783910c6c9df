#include "backends/trace/trace.h"

#include <algorithm>

#include "backends/devices.h"
#include "backends/trace/compare.h"
#include "backends/trace/wrapper.h"
#include "formats/npy.h"
#include "pretrained/model_files.h"
#include "support/testing.h"
#include "train/memory_plan.h"
#include "train/start_weights.h"

namespace weft::trace {
namespace {

// A back end whose kernel for one operation, in one place, is 1% off in one element.
class Faulty : public Wrapper {
 public:
  Faulty(std::string call, std::string argument)
      : Wrapper(open_device("cpu")), call_(std::move(call)), argument_(std::move(argument)) {}

 private:
  void observe(const ops::Op& op, const ops::Signature& signature) override {
    inner().execute(op);
    for (const ops::Argument& argument : signature.arguments) {
      if (path() + std::string(signature.name) != call_ || argument.name != argument_) continue;
      argument.tensor->row<float>(5)[3] += 0.01F * std::ranges::max(to_floats(*argument.tensor));
    }
  }

  std::string call_, argument_;
};

class Dumps : public testing::Test {
 protected:
  // One training step of a small Llama.
  Path dump(std::unique_ptr<Backend> device) {
    folder_.write("config.json", R"({"model_type": "llama", "vocab_size": 50, "hidden_size": 32,
        "intermediate_size": 40, "num_hidden_layers": 4, "num_attention_heads": 4})");
    Path out = folder_.path() / std::to_string(++dumps_);
    const auto backend = with_dump(std::move(device), {out});
    const TrainerSettings settings{.model = ModelFiles::open(folder_.path(), Need::kConfig).config,
                                   .batch = 2,
                                   .row_tokens = 12};
    const Groups& groups = Groups::alone();
    const auto model = make_model(*backend, groups, settings,
                                  plan_memory(settings, groups.place, backend->info()).arena);
    Trainer trainer(*model, settings);
    set_start_weights(model->weights, {}, 0);
    const Scope scope(*backend, "step 1");
    trainer.step(random_batches(settings, settings.batch, {}), 1, 1e-5);
    return out;
  }

  static std::string first_mismatch(const Path& a, const Path& b) {
    const Comparison comparison = compare_dumps(a, b, {});
    return comparison.first_mismatch() != nullptr ? comparison.first_mismatch()->name : "";
  }

  test::TempFolder folder_;
  int dumps_ = 0;
};

TEST_F(Dumps, APlantedFaultIsNamed) {
  const Path truth = dump(open_device("reference"));
  EXPECT_EQ(first_mismatch(truth, dump(open_device("cpu"))), "");
  for (const auto& [call, argument] :
       {std::pair{"step-1/forward/layers.2/attention/attention", "out"},
        {"step-1/backward/layers.1/mlp/fused_matmul", "grad_in"}}) {
    EXPECT_EQ(first_mismatch(truth, dump(std::make_unique<Faulty>(call, argument))),
              fmt::format("{}.0.{}", call, argument));
  }
}

TEST(Npy, ADamagedFileIsRefused) {
  const test::TempFolder folder;
  const std::vector<float> values = {1, 2, 3, 4, 5, 6};
  write_npy(folder.path() / "whole.npy", Tensor::borrow(values).reshape(2, 3));
  EXPECT_EQ(to_floats(read_npy(folder.path() / "whole.npy")), values);
  const std::string whole = read_file(folder.path() / "whole.npy", 1000);
  for (size_t size = 0; size < whole.size(); size += 3) {
    EXPECT_TRUE(test::refuses([&] { read_npy(folder.write("cut.npy", whole.substr(0, size))); },
                              {"cut.npy"}));
  }
  for (const char* shape :
       {"(4294967296, 4294967296)", "(99999999999999999999,)", "(-2, -3)", "(0,)"}) {
    std::string bytes = whole;
    bytes.replace(bytes.find("(2, 3)"), std::strlen(shape), shape);
    EXPECT_TRUE(
        test::refuses([&] { read_npy(folder.write("odd.npy", bytes)); }, {"odd.npy", "shape"}));
  }
}

}  // namespace
}  // namespace weft::trace
