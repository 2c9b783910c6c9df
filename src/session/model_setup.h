#pragma once

// What the commands that run a model have in common.

#include "cli/command_line.h"
#include "cli/trace_options.h"
#include "data/options.h"
#include "pretrained/model_files.h"
#include "session/step_size.h"

namespace weft {
class Rendezvous;
struct Machine;
}  // namespace weft

namespace weft::cli {

struct ModelOptions {
  std::string model, base, tokenizer;
  std::vector<std::string> new_tokens;  // For training alone.
  bool from_scratch = false;
  std::optional<int64_t> seed;  // Without one, sampling draws its own, and all else takes 0.

  void declare(Options& options);
  ModelFiles open() const;
  // Stored weights, or random ones under --from-scratch.
  void load_weights(const ModelFiles& files, ParameterStore& store) const;
};

void declare_model(Options& options, std::string& model, std::string& base);
void require_stored_base(bool from_scratch, int64_t adapter_rank);
void declare_precision(Options& options, std::optional<DType>& precision);

struct DeviceOptions {
  std::string device = "auto";
  std::optional<DType> precision;
  TraceOptions trace;

  void declare(Options& options);
  std::unique_ptr<Backend> open(const Rendezvous* rendezvous = nullptr) const;
  DType dtype(const Backend& backend) const;
};

// The shape of a step, and how it is divided.
struct StepOptions {
  StepWishes wishes;
  std::optional<int64_t> seq;
  std::string layout;
  BalanceScope balance = BalanceScope::kStep;
  int64_t lora_rank = 0;
  std::optional<double> lora_alpha;
  std::vector<std::string> lora_targets;

  void declare(Options& options, bool training);
  // The parts of it that a planner doesn't choose.
  void declare_rows(Options& options);
  void declare_learning(Options& options);
  int64_t accum() const { return wishes.accum.value_or(1); }
  bool plans_itself() const { return layout == "auto"; }
  // What is left open gets the value that training on plenty of short examples would choose.
  // Also gives `files` the adapter that --lora asks for.
  TrainerSettings settings(ModelFiles& files, DType dtype) const;
};

// Tells the data what it needs to know of the model and the step.
void fit_data_to(const ModelFiles& files, const StepOptions& step, DataOptions& data);

// A device, and this process's place among the job's ranks.
class Job {
 public:
  Job(const DeviceOptions& device, const StepOptions& step, const ModelConfig& config,
      Rendezvous* rendezvous = nullptr);
  // In two steps: the ranks meet, and are arranged later.
  Job(const DeviceOptions& device, Rendezvous* rendezvous);
  void arrange(const StepOptions& step, const ModelConfig& config);
  void arrange(const Layout& layout) { groups_.emplace(*world_, layout); }

  // Every rank calls this.
  Machine probe(DType dtype);

  Backend& backend() { return *backend_; }
  Communicator& world() { return *world_; }
  const Groups& groups() const { return *groups_; }
  // Only one rank prints the result.
  bool leads() const { return world_->rank() == 0; }

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Communicator> world_;
  std::optional<Groups> groups_;
  int local_rank_;
};

}  // namespace weft::cli
