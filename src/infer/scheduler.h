#pragma once

#include <list>

#include "infer/sequence.h"

namespace weft::infer {

// Decides which tokens each step computes. Requests start in the order in which they came, each
// from the longest prefix of it that the cache has. When pages run out, kept prefixes go first, and
// then the youngest request is preempted: it waits again, and its tokens are computed anew.
class Scheduler {
 public:
  struct Counts {
    int64_t reused_tokens = 0, preemptions = 0;
  };

  // `rows` is the most tokens that a step can sample.
  Scheduler(PagedCache& cache, const EngineSettings& settings, int64_t rows)
      : cache_(cache), settings_(settings), rows_(rows) {}

  void add(Sequence sequence) { waiting_.push_back(std::move(sequence)); }
  // Takes a sequence out, if it is here. What was computed of it is kept for later ones.
  std::optional<Sequence> remove(int64_t id);
  // Makes a running sequence begin again from its first token.
  void restart(Sequence& sequence);

  // The sequences of the next step, those of one token first. Each has its `chunk`, and its pages.
  std::vector<Sequence*> schedule();
  // After the step, for each of those.
  void advance(Sequence& sequence);

  const std::list<Sequence>& running() const { return running_; }
  const std::list<Sequence>& waiting() const { return waiting_; }
  const Counts& counts() const { return counts_; }

 private:
  // Where a sequence could begin.
  struct Prefix {
    const Context* source = nullptr;
    int64_t length = 0;
    int64_t shared = 0;  // The most that it has in common with any context, resumable or not.
  };

  void admit();
  Prefix best_prefix(const Sequence& sequence) const;
  bool waits_for_another(const Sequence& sequence, const Prefix& prefix);
  bool start(Sequence& sequence, const Prefix& prefix);
  void choose_chunks();
  bool make_room(Sequence& sequence, int64_t end, int64_t spare);
  void keep(const Context& context);

  PagedCache& cache_;
  EngineSettings settings_;
  int64_t rows_;
  std::list<Sequence> waiting_, running_;  // The oldest first.
  std::list<Context> kept_;                // The least recently used first.
  Counts counts_;
};

}  // namespace weft::infer
