#pragma once

// `weft train` as its other callers see it: `weft deploy`, and the library's fine_tune().

#include "session/layout_choice.h"
#include "cli/ranked_command.h"
#include "session/job_config.h"

namespace weft::cli {

class TrainCommand : public RankedCommand {
 public:
  struct Request {
    const ModelOptions& model;
    const DeviceOptions& device;
    const StepOptions& step;
    const Arrangement& arrangement;
    const RunOptions& run;
    Path out;
    std::optional<int64_t> ranks;
  };

  // What the parsed options ask for. Refuses those that contradict each other.
  virtual Request request() const = 0;
  // Trains as one rank. The first rank gets the metrics of the step whose model is written.
  virtual std::optional<Json> train_rank(Rendezvous* rendezvous) = 0;
};

std::unique_ptr<TrainCommand> make_train_command();

}  // namespace weft::cli
