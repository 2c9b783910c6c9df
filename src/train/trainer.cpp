#include "train/trainer.h"

#include <utility>

namespace weft {
namespace {

// One micro-batch in one chunk, from its forward pass to its backward.
struct InFlight {
  std::optional<Inputs> inputs;
  Decoder::Saved saved;
  Tensor carried;  // What the next action takes: an input, or a result to send.
  std::unique_ptr<Communicator::Request> arriving;
};

}  // namespace

Trainer::Trainer(Backend& backend, const Groups& groups, TrainerSettings settings,
                 int64_t arena_bytes)
    : backend_(backend),
      groups_(groups),
      settings_(std::move(settings)),
      arena_(backend.allocate(arena_bytes), arena_bytes),
      model_(settings_.model, settings_.lora, groups.place, settings_.learns) {
  const TrainerSettings& s = settings_;
  model_.allocate(backend, groups, s.dtype, s.row_tokens);
  if (s.objective == Objective::kDpo) {
    loss_ = std::make_unique<PreferenceLoss>(backend, s.accum, s.capacity(), s.dpo_beta);
  } else {
    loss_ = std::make_unique<TokenLoss>(backend, s.accum);
  }
  if (!s.learns) return;
  optimizer_.emplace(backend, groups, model_.store(), s.optimizer);
  if (s.model.sparse_layers() > 0) balancer_.emplace(backend, groups, s.model, s.accum, s.balance);
}

StepResult Trainer::differentiate(std::span<const MicroBatch> micros) {
  StepResult result{count(micros)};
  if (balancer_) balancer_->start_step(result.totals.tokens);
  if (balancer_ && balancer_->needs_look_ahead()) {
    sweep(micros, result.totals, Purpose::kCountRouting);
    balancer_->close_counts();
  }
  sweep(micros, result.totals, Purpose::kLearn);
  model_.store().finish_gradients();

  result.gradient_norm = optimizer_->gradient_norm();
  collect(micros, result.totals);
  if (balancer_) result.experts = balancer_->collect();
  return result;
}

StepResult Trainer::step(std::span<const MicroBatch> micros, int64_t update, double lr) {
  StepResult result = differentiate(micros);
  result.applied = std::isfinite(result.gradient_norm) && std::isfinite(result.totals.loss);
  if (result.applied) {
    optimizer_->apply(update, lr, result.gradient_norm);
  } else {
    optimizer_->discard_gradients();
  }
  return result;
}

void Trainer::trace(std::span<const MicroBatch> micros, ScheduleHook schedule_hook) {
  std::swap(schedule_hook_, schedule_hook);
  optimizer_->apply(1, 0, 0);
  differentiate(micros);
  std::swap(schedule_hook_, schedule_hook);
}

Totals Trainer::evaluate(std::span<const MicroBatch> micros) {
  Totals totals = count(micros);
  sweep(micros, totals, Purpose::kEvaluate);
  collect(micros, totals);
  return totals;
}

Totals Trainer::count(std::span<const MicroBatch> micros) const {
  double counts[3] = {};
  for (const MicroBatch& micro : micros) {
    counts[0] += micro.batch.size();
    counts[1] += micro.batch.supervised();
    counts[2] += micro.batch.sides() / 2.0;
  }
  groups_.dp->sum_on_host(counts);
  return {.tokens = counts[0], .supervised = counts[1], .pairs = counts[2]};
}

void Trainer::collect(std::span<const MicroBatch> micros, Totals& totals) {
  Totals own;
  loss_->collect(micros, own);
  const MeshCoordinate& place = groups_.place;
  if (place.tp() != 0 || place.pp() != place.layout.pp - 1) own = {};
  double sums[] = {own.loss, own.margin, own.correct};
  groups_.world.sum_on_host(sums);
  totals += {.loss = sums[0], .margin = sums[1], .correct = sums[2]};
}

void Trainer::follow_schedule(bool with_backward, const Perform& perform) {
  const MeshCoordinate& place = groups_.place;
  std::vector<Action>& schedule = schedules_[with_backward ? 1 : 0];
  if (schedule.empty()) {
    schedule =
        make_schedule(place.layout, static_cast<int>(settings_.accum), with_backward)[place.pp()];
  }
  for (const Action& action : schedule) perform(action);
}

void Trainer::sweep(std::span<const MicroBatch> micros, const Totals& all, Purpose purpose) {
  const Layout& layout = groups_.place.layout;
  const bool learning = purpose == Purpose::kLearn;
  std::map<std::pair<int, int>, InFlight> flights;
  std::unique_ptr<Communicator::Request> leaving[2];  // The last send in each direction.

  schedule_hook_(learning, [&](const Action& action) {
    const MicroBatch& micro = micros[action.micro_batch];
    const bool complete = action.micro_batch + 1 == settings_.accum;
    const bool at_head = action.chunk + 1 == layout.chunks();
    InFlight& flight = flights[{action.micro_batch, action.chunk}];
    Step step{.backend = backend_,
              .arena = arena_,
              .groups = groups_,
              .dtype = storage_type(settings_.dtype),
              .tokens = micro.batch.size(),
              .capacity = settings_.capacity(),
              .training = learning,
              .recompute = settings_.recompute};
    const int peer = action.peer_chunk() % layout.pp;

    if (action.kind == Action::Kind::kReceive) {
      flight.carried = step.stream().rows(settings_.model.width);
      flight.arriving = groups_.pp->start(comm::Exchange{.receives = {{peer, flight.carried}}});
      return;
    }
    if (action.kind == Action::Kind::kSend) {
      auto& last = leaving[action.backward ? 1 : 0];
      if (last) last->wait();
      last =
          groups_.pp->start(comm::Exchange{.sends = {{peer, std::exchange(flight.carried, {})}}});
      return;
    }
    if (const auto arriving = std::move(flight.arriving)) arriving->wait();
    if (action.backward) {
      step.inputs = &*flight.inputs;
      if (balancer_) step.balance = balancer_->for_backward(action.micro_batch, step.tokens);
      flight.carried = model_.backward(step, action.chunk, std::move(flight.carried),
                                       std::move(flight.saved), complete);
    } else {
      step.inputs = &flight.inputs.emplace(step, settings_.model, micro.batch,
                                           Inputs::CachePlaces(), settings_.lora.embedding_tokens);
      if (balancer_ && purpose != Purpose::kEvaluate)
        step.balance = balancer_->for_forward(action.micro_batch);
      flight.carried = model_.forward(step, action.chunk, std::move(flight.carried), flight.saved);
      if (at_head && purpose != Purpose::kCountRouting) {
        loss_->score(step, model_, flight.carried,
                     {action.micro_batch, micro, all, learning, complete});
      }
    }
    if (action.backward || !learning) {
      flight.inputs.reset();
      flight.saved = {};
      if (action.backward ? action.chunk == 0 : at_head) flight.carried = {};  // No one is sent it.
    }
  });
  for (const auto& request : leaving) {
    if (request) request->wait();
  }
}

}  // namespace weft
