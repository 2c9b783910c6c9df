#pragma once

#include "infer/sequence.h"
#include "model/model.h"

namespace weft::infer {

// Runs the model over a step's chunks. A step that only decodes is recorded once for each batch
// size, and replayed from then on: on CUDA, as a graph.
class Runner {
 public:
  // The head writes to `logits`.
  Runner(Model& model, PagedCache& cache, const EngineSettings& settings, Tensor logits);

  // Queues the work. The logits get a row for each position that is sampled, in order.
  void run(std::span<Sequence* const> sequences);

 private:
  struct Step {
    Rows tokens;
    Inputs inputs;
    KvCache cache;
  };

  int64_t padded(int64_t batch) const;
  void forward(const Step& step) const;

  Model& model_;
  PagedCache& cache_;
  EngineSettings settings_;
  Tensor logits_;
  std::vector<Tensor> rope_tables_;
  const Step* step_ = nullptr;                         // The one that is being run.
  std::map<int64_t, std::function<void()>> decoders_;  // By batch size.
};

}  // namespace weft::infer
