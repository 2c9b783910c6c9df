#include "train/trainer.h"

#include <numeric>
#include <utility>

#include "model/tape/context_parallel.h"

namespace weft {
namespace {

std::vector<comm::Exchange::Transfer> transfers(int peer, const Decoder::Carried& carried) {
  std::vector<comm::Exchange::Transfer> result;
  result.reserve(carried.size());
  for (const Tensor& values : carried) result.push_back({peer, values});
  return result;
}

}  // namespace

// One micro-batch in one chunk, from its forward pass to its backward.
struct Trainer::InFlight {
  std::optional<Pass> pass;
  Decoder::Carried carried;  // What the next action takes: an input, or a result to send.
  std::unique_ptr<Communicator::Request> arriving;
};

std::unique_ptr<Model> make_model(Backend& backend, const Groups& groups,
                                  const TrainerSettings& settings, int64_t arena_bytes) {
  return std::make_unique<Model>(
      backend, groups, settings.model, settings.lora,
      Model::Options{settings.dtype, settings.learns, arena_bytes, settings.offload});
}

Trainer::Trainer(Model& model, TrainerSettings settings)
    : model_(model), groups_(model.weights.groups()), settings_(std::move(settings)) {
  const TrainerSettings& s = settings_;
  Backend& backend = model.weights.backend();
  rope_tables_ = model.decoder.rope_tables(backend, s.row_tokens);
  loss_ = s.objective->make_loss({model, s.loss, s.dtype, s.accum, s.row_tokens});
  if (!s.learns) return;
  optimizer_.emplace(model.weights, s.optimizer);
  if (s.model.sparse_layers() > 0) balancer_.emplace(backend, groups_, s.model, s.accum, s.balance);
}

TokenShare Trainer::share_of(const MicroBatch& micro) const {
  return {micro.batch.size(), groups_.cp->rank(), groups_.cp->size()};
}

Rows Trainer::own_tokens(const MicroBatch& micro) const {
  return model_.weights.token_rows(share_of(micro).count,
                                   ceil_div(settings_.capacity(), groups_.cp->size()));
}

// The tokens are numbered in the order of the step's rows, which no layout changes.
void Trainer::draw_dropout(std::span<const MicroBatch> micros, int64_t update) {
  Communicator& dp = *groups_.dp;
  std::vector<double> tokens(dp.size());
  for (const MicroBatch& micro : micros) tokens[dp.rank()] += micro.batch.size();
  dp.sum_on_host(tokens);
  DropoutDraw draw{RandomKey{settings_.seed}.with("dropout").with(update),
                   std::llround(std::reduce(tokens.begin(), tokens.begin() + dp.rank()))};
  dropout_.clear();
  for (const MicroBatch& micro : micros) {
    dropout_.push_back({draw.key, draw.first_token + share_of(micro).first});
    draw.first_token += micro.batch.size();
  }
}

StepResult Trainer::differentiate(std::span<const MicroBatch> micros, int64_t update) {
  StepResult result{count(micros)};
  if (settings_.lora.dropout > 0) draw_dropout(micros, update);
  if (balancer_) balancer_->start_step(result.totals.tokens);
  if (balancer_ && balancer_->needs_look_ahead()) count_routing(micros, result.totals);
  sweep(micros, result.totals, Purpose::kLearn);
  model_.weights.finish_gradients();

  result.gradient_norm = optimizer_->gradient_norm();
  collect(result.totals);
  if (balancer_) result.experts = balancer_->collect();
  return result;
}

// Without a pipeline, the first micro-batch's own forward pass comes before any backward, and
// counts it. So each turn of the schedule takes the next micro-batch, and the last has none.
void Trainer::count_routing(std::span<const MicroBatch> micros, const Totals& all) {
  const bool has_pipeline = groups_.pp->size() > 1;
  sweep(micros, all, Purpose::kCountRouting, has_pipeline ? 0 : 1);
  if (has_pipeline) balancer_->close_counts();
}

StepResult Trainer::step(std::span<const MicroBatch> micros, int64_t update, double lr) {
  StepResult result = differentiate(micros, update);
  result.applied = apply(result, update, lr);
  return result;
}

bool Trainer::apply(const StepResult& last, int64_t update, double lr) {
  const bool is_finite = std::isfinite(last.gradient_norm) && std::isfinite(last.totals.loss);
  if (is_finite) {
    optimizer_->apply(update, lr, last.gradient_norm);
  } else {
    optimizer_->discard_gradients();
  }
  return is_finite;
}

void Trainer::trace(std::span<const MicroBatch> micros, ScheduleHook schedule_hook) {
  std::swap(schedule_hook_, schedule_hook);
  optimizer_->apply(1, 0, 0);
  differentiate(micros, 1);
  std::swap(schedule_hook_, schedule_hook);
}

Totals Trainer::evaluate(std::span<const MicroBatch> micros) {
  Totals totals = count(micros);
  sweep(micros, totals, Purpose::kEvaluate);
  collect(totals);
  return totals;
}

Totals Trainer::count(std::span<const MicroBatch> micros) const {
  double counts[3] = {};
  for (const MicroBatch& micro : micros) {
    counts[0] += micro.batch.size();
    counts[1] += micro.batch.supervised();
    counts[2] += loss_->count(micro.batch);
  }
  groups_.dp->sum_on_host(counts);
  return {.tokens = counts[0], .supervised = counts[1], .items = counts[2]};
}

void Trainer::collect(Totals& totals) {
  Totals own = loss_->collect();
  std::vector<double> sums = {own.loss};
  for (const auto& [name, sum] : own.metrics) sums.push_back(sum);
  if (!groups_.place.reports_losses()) std::ranges::fill(sums, 0);
  groups_.world.sum_on_host(sums);
  own.loss = sums[0];
  for (size_t i = 0; i < own.metrics.size(); ++i) own.metrics[i].second = sums[i + 1];
  totals += own;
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

void Trainer::forward(const Action& action, const MicroBatch& micro, const Totals& all,
                      Purpose purpose, InFlight& flight) {
  const bool learning = purpose == Purpose::kLearn;
  const Rows tokens = own_tokens(micro);
  Pass& pass = flight.pass.emplace(Pass{
      .tokens = tokens,
      .weights = model_.weights,
      .inputs =
          upload_inputs(tokens, groups_.place, settings_.model,
                        {.batch = micro.batch, .trained_tokens = settings_.lora.embedding_tokens}),
      .rope_tables = rope_tables_,
      .recompute = settings_.recompute,
      .recomputed_blocks = settings_.recompute_layers.value_or(INT64_MAX),
      .mlp_tile = settings_.mlp_tile,
      .pinned = settings_.offload.activations ? &pinned_ : nullptr,
      .is_last_micro_batch = action.micro_batch + 1 == settings_.accum,
      .temperature = settings_.loss.temperature,
      .tape = Tape(learning)});
  if (balancer_ && purpose != Purpose::kEvaluate)
    pass.balance = balancer_->for_forward(action.micro_batch);
  if (!dropout_.empty() && purpose != Purpose::kEvaluate)
    pass.dropout = dropout_[action.micro_batch];
  flight.carried = model_.decoder.forward(pass, action.chunk, std::move(flight.carried));

  if (action.chunk + 1 < groups_.place.layout.chunks() || purpose == Purpose::kCountRouting) return;
  // When learning, the head turns its input into that input's gradient. The loss sees the whole
  // micro-batch on every context-parallel rank, and each runs the head on its own tokens.
  loss_->score({action.micro_batch, micro, pass.all_supervised(), all.items, learning,
                [&](const Tensor& weights, const Criterion& criterion) {
                  return all_gather_supervised(
                      pass, model_.decoder.losses(pass, flight.carried[0],
                                                  own_supervised(pass, weights), criterion));
                }});
}

void Trainer::sweep(std::span<const MicroBatch> micros, const Totals& all, Purpose purpose,
                    int skipped) {
  const Layout& layout = groups_.place.layout;
  const bool learning = purpose == Purpose::kLearn;
  std::map<std::pair<int, int>, InFlight> flights;
  std::unique_ptr<Communicator::Request> leaving[2];  // The last send in each direction.

  schedule_hook_(learning, [&](Action action) {
    action.micro_batch += skipped;
    if (action.micro_batch == std::ssize(micros)) return;
    const MicroBatch& micro = micros[action.micro_batch];
    InFlight& flight = flights[{action.micro_batch, action.chunk}];
    const int peer = action.peer_chunk() % layout.pp;

    if (action.kind == Action::Kind::kReceive) {
      flight.carried = model_.decoder.room_before(std::max(action.chunk, action.peer_chunk()),
                                                  own_tokens(micro));
      flight.arriving =
          groups_.pp->start(comm::Exchange{.receives = transfers(peer, flight.carried)});
      return;
    }
    if (action.kind == Action::Kind::kSend) {
      auto& last = leaving[action.backward ? 1 : 0];
      if (last) last->wait();
      last = groups_.pp->start(
          comm::Exchange{.sends = transfers(peer, std::exchange(flight.carried, {}))});
      return;
    }
    if (const auto arriving = std::move(flight.arriving)) arriving->wait();
    if (action.backward) {
      if (balancer_)
        flight.pass->balance = balancer_->for_backward(action.micro_batch, micro.batch.size());
      flight.carried = Decoder::backward(*flight.pass, std::move(flight.carried));
    } else {
      forward(action, micro, all, purpose, flight);
      if (learning) return;
    }
    flight.pass.reset();
    if (action.chunk == (action.backward ? 0 : layout.chunks() - 1))
      flight.carried = {};  // No one is sent it.
  });
  for (const auto& request : leaving) {
    if (request) request->wait();
  }
}

}  // namespace weft
