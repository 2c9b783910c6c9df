#include "infer/scheduler.h"

#include "core/error.h"

namespace weft::infer {
namespace {

// A prefix shorter than this is computed again, since waiting for it would take a step too.
constexpr int64_t kWorthWaiting = 8;

// How many of the sequence's tokens `other` has too, and the sequence needs no logits of.
int64_t shared_length(const Sequence& sequence, const Context& other) {
  if (sequence.adapter != other.adapter || sequence.first_angle_row != other.first_angle_row)
    return 0;
  const auto start = std::span(sequence.tokens).first(sequence.first_sampled());
  return std::ranges::mismatch(start, other.tokens).in1 - start.begin();
}

void forget_memory(Sequence& sequence) {
  sequence.computed = sequence.branch = 0;
  sequence.pages.clear();
  sequence.state = nullptr;
}

}  // namespace

std::optional<Sequence> Scheduler::remove(int64_t id) {
  for (std::list<Sequence>* queue : {&running_, &waiting_}) {
    const auto found = std::ranges::find(*queue, id, &Sequence::id);
    if (found == queue->end()) continue;
    Sequence sequence = std::move(*found);
    queue->erase(found);
    keep(sequence);
    return sequence;
  }
  return std::nullopt;
}

void Scheduler::restart(Sequence& sequence) {
  forget_memory(sequence);
  waiting_.splice(waiting_.begin(), running_,
                  std::ranges::find(running_, sequence.id, &Sequence::id));
}

std::vector<Sequence*> Scheduler::schedule() {
  admit();
  choose_chunks();
  std::vector<Sequence*> batch;
  for (auto next = running_.begin(); next != running_.end();) {
    if (next->chunk == 0) {
      ++next;
    } else if (make_room(*next, next->computed + next->chunk, 0)) {
      batch.push_back(&*next++);
    } else {
      const bool is_youngest = &*next == &running_.back();
      restart(running_.back());
      ++counts_.preemptions;
      if (is_youngest) break;
    }
  }
  if (batch.empty()) fail("the cache has no room for one sequence");
  std::ranges::stable_partition(batch, [](const Sequence* s) { return s->chunk == 1; });
  return batch;
}

void Scheduler::advance(Sequence& sequence) {
  cache_.advance(sequence, sequence.chunk);
  if (sequence.computed == sequence.branch) keep(sequence);
}

// A sequence that waits for another's prefix keeps its place, and lets later ones start.
void Scheduler::admit() {
  int64_t backlog = 0;
  for (const Sequence& sequence : running_) backlog += sequence.pending();
  auto next = waiting_.begin();
  for (int64_t places = settings_.sequences - std::ssize(running_);
       places > 0 && next != waiting_.end() && backlog <= settings_.step_tokens; --places) {
    const auto sequence = next++;
    const Prefix prefix = best_prefix(*sequence);
    if (waits_for_another(*sequence, prefix)) continue;
    if (!start(*sequence, prefix)) return;
    backlog += sequence->pending();
    running_.splice(running_.end(), waiting_, sequence);
  }
}

Scheduler::Prefix Scheduler::best_prefix(const Sequence& sequence) const {
  Prefix best;
  const auto consider = [&](const Context& other) {
    if (best.length == sequence.first_sampled()) return;
    const int64_t shared = shared_length(sequence, other);
    best.shared = std::max(best.shared, shared);
    if (const int64_t length = cache_.resumable(other, shared); length > best.length)
      best = {&other, length, best.shared};
  };
  std::for_each(kept_.rbegin(), kept_.rend(), consider);
  std::ranges::for_each(running_, consider);
  return best;
}

// Whether a running sequence is about to compute more of this one's prompt, as the first of a
// prompt's samples is for the others. It is then asked to stop where the two part.
bool Scheduler::waits_for_another(const Sequence& sequence, const Prefix& prefix) {
  if (prefix.shared == prefix.length) return false;
  for (Sequence& other : running_) {
    const int64_t shared = shared_length(sequence, other);
    if (shared <= std::max(other.computed, prefix.length) || shared < kWorthWaiting) continue;
    if (other.branch <= other.computed || shared < other.branch) other.branch = shared;
    return true;
  }
  return false;
}

bool Scheduler::start(Sequence& sequence, const Prefix& prefix) {
  if (prefix.source != nullptr) {
    cache_.resume(sequence, *prefix.source, prefix.length);
    const auto used =
        std::ranges::find(kept_, prefix.source, [](const Context& kept) { return &kept; });
    if (used != kept_.end()) kept_.splice(kept_.end(), kept_, used);
  }
  // Each of the others gets a page to grow into, or this would only be preempted again.
  if (!make_room(sequence, sequence.computed + sequence.pending(), std::ssize(running_))) {
    forget_memory(sequence);
    return false;
  }
  // Another had this prefix, but has gone past it. A third request may well have it too.
  if (prefix.shared >= prefix.length + kWorthWaiting) sequence.branch = prefix.shared;
  if (!sequence.reused) counts_.reused_tokens += sequence.reused.emplace(prefix.length);
  return true;
}

// Replies get their tokens first, so that a long prompt doesn't stall them.
void Scheduler::choose_chunks() {
  int64_t tokens = settings_.step_tokens, rows = rows_;
  for (const bool decodes : {true, false}) {
    for (Sequence& s : running_) {
      if ((s.pending() == 1) != decodes) continue;
      const int64_t unsampled = s.first_sampled() - s.computed;
      s.chunk = std::min({s.pending(), tokens, unsampled + rows});
      if (s.branch > s.computed) s.chunk = std::min(s.chunk, s.branch - s.computed);
      tokens -= s.chunk;
      rows -= std::max<int64_t>(0, s.chunk - unsampled);
    }
  }
}

bool Scheduler::make_room(Sequence& sequence, int64_t end, int64_t spare) {
  while (!cache_.reserve(sequence, end, spare)) {
    if (kept_.empty()) return false;
    kept_.pop_front();
  }
  return true;
}

// Their number is bounded, because each new request is compared with them all.
void Scheduler::keep(const Context& context) {
  if (context.computed == 0) return;
  Context& kept = kept_.emplace_back(context);
  kept.tokens.resize(context.computed);
  cache_.resume(kept, context, context.computed);
  if (std::ssize(kept_) > 2 * settings_.sequences + 16) kept_.pop_front();
}

}  // namespace weft::infer
