#pragma once

#include "infer/engine_plan.h"
#include "infer/request.h"
#include "model/model.h"

namespace weft {

// Generates for many requests at once, from a model that is whole on one device:
//
//   Engine engine(model, plan.settings);
//   for (Request& request : requests) engine.submit(std::move(request));
//   while (!engine.is_idle()) engine.step();
//
// Requests may come and go between any two steps, and each gets the tokens that it would get alone.
// Only check() may be called from another thread.
class Engine {
 public:
  using Id = int64_t;

  struct Counts {
    int64_t running = 0, waiting = 0;
    double cache_use = 0;  // The share of the cache that running requests hold.
    // Since the start.
    int64_t steps = 0, computed_tokens = 0, reused_tokens = 0, sampled_tokens = 0, preemptions = 0;
  };

  // It borrows `model`, and takes all its memory from the model's arena. So while it lives, nothing
  // else may use the model or change its weights.
  Engine(Model& model, const EngineSettings& settings);
  ~Engine();

  const EngineSettings& settings() const;

  // Refuses a prompt that is empty or longer than the context, and ids that the model lacks.
  void check(const Request& request) const;
  // Checks the request, and queues it. Requests start in the order in which they came.
  Id submit(Request request);
  // Ends a request at once, unless it has ended already.
  void cancel(Id id);

  bool is_idle() const;
  // One pass of the model: a token for each running request, and chunks of new prompts.
  void step();
  Counts counts() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace weft
