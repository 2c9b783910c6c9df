#include "cluster/step_trace.h"

#include <map>
#include <unordered_map>
#include <utility>

#include "backends/dry/dry.h"
#include "model/pipeline_stages.h"
#include "model/tape/recompute.h"
#include "train/memory_plan.h"

namespace weft {
namespace {

struct WorkHash {
  size_t operator()(const Work& work) const {
    return std::hash<double>()(work.amount + work.shape[1]);
  }
};

class Recorder : public DryBackend {
 public:
  // A message of the trace.
  struct Recorded : Awaitable {
    Recorded(Recorder& to, int number) : recorder(to), index(number) {}
    void wait() override { recorder.add({TraceEvent::Kind::kWait, index}); }
    Recorder& recorder;
    int index;
  };

  Recorder(StepTrace& trace, const TrainerSettings& settings, const Software& software)
      : DryBackend({}),
        trace_(trace),
        replays_forward_(software.recomputes_everything && settings.recompute == Recompute::kFull &&
                         settings.mlp_tile == 0),
        skips_recomputing_(replays_forward_ ||
                           (software.routes_once && settings.recompute == Recompute::kNone)),
        has_fp8_experts_(software.fp8_experts && is_fp8(settings.dtype)) {}

  void execute(const ops::Op& op) override {
    if (is_muted()) return;
    Work work = work_of(op);
    if (work.groups > 0 && has_fp8_experts_) work.dtype = DType::kE4M3;
    const auto [entry, fresh] = works_.try_emplace(work, works_.size());
    if (fresh) trace_.works.push_back(entry->first);
    add({recompute_depth_ > 0 ? TraceEvent::Kind::kRecompute : TraceEvent::Kind::kCompute,
         entry->second});
    if (peak_pinned_bytes() > 0) reach_over_bus(op);
  }
  std::unique_ptr<Awaitable> start_copy(const Tensor& from, const Tensor& /*to*/,
                                        Toward toward) override {
    return std::make_unique<Recorded>(*this, start_on_bus(from.bytes(), toward));
  }
  void download(const Tensor& device, const Tensor& host) override {
    DryBackend::download(device, host);
    add({TraceEvent::Kind::kSync});
  }

  // Other trainers recompute by calling a block's forward again, so its events stand in for weft's.
  void enter(std::string_view name) override {
    scopes_.emplace_back(name, events_.size());
    if (name != kRecomputeScope) return;
    if (replays_forward_) {
      for (const TraceEvent event : forwards_[scopes_.end()[-2].first]) {
        add({event.kind == TraceEvent::Kind::kCompute ? TraceEvent::Kind::kRecompute : event.kind,
             event.index});
      }
    }
    recompute_depth_ = scopes_.size();
  }
  void leave() override {
    if (scopes_.size() == recompute_depth_) recompute_depth_ = 0;
    if (replays_forward_ && scopes_.size() == 2 && scopes_[0].first == "forward") {
      forwards_[scopes_[1].first].assign(events_.begin() + scopes_[1].second, events_.end());
    }
    scopes_.pop_back();
  }

  void add(TraceEvent event) {
    if (!is_muted()) events_.push_back(event);
  }
  int start(const StepTrace::Message& message) {
    trace_.messages.push_back(message);
    add({TraceEvent::Kind::kStart, static_cast<int>(trace_.messages.size() - 1)});
    return static_cast<int>(trace_.messages.size() - 1);
  }
  int new_group() { return trace_.groups++; }
  // The events since the last cut.
  StepTrace::Events cut() { return std::exchange(events_, {}); }

 private:
  bool is_muted() const { return skips_recomputing_ && recompute_depth_ > 0; }

  int start_on_bus(int64_t bytes, Toward toward) {
    const auto [entry, fresh] = bus_groups_.try_emplace(toward);
    if (fresh) entry->second = new_group();
    return start({{Pattern::kSend, {}, static_cast<double>(bytes)},
                  entry->second,
                  StepTrace::Payload::kOffloaded});
  }
  // An operation on pinned memory reads and writes it at the same time.
  void reach_over_bus(ops::Op op) {
    int64_t read = 0, written = 0;
    for (const ops::Argument& argument : ops::signature_of(op).arguments) {
      if (!is_pinned(*argument.tensor)) continue;
      if (argument.access != ops::Access::kWrite) read += argument.tensor->bytes();
      if (argument.access != ops::Access::kRead) written += argument.tensor->bytes();
    }
    if (const int64_t bytes = std::max(read, written); bytes > 0)
      add({TraceEvent::Kind::kWait, start_on_bus(bytes, Toward::kDevice)});
  }

  StepTrace& trace_;
  bool replays_forward_, skips_recomputing_, has_fp8_experts_;
  StepTrace::Events events_;
  std::unordered_map<Work, int, WorkHash> works_;
  std::vector<std::pair<std::string, size_t>> scopes_;  // Each with its first event.
  size_t recompute_depth_ = 0;
  std::map<std::string, StepTrace::Events> forwards_;
  std::map<Toward, int> bus_groups_;
};

class RecordedGroup : public Communicator {
 public:
  RecordedGroup(Recorder& recorder, int rank, Team team)
      : Communicator(rank, team.size),
        recorder_(recorder),
        team_(team),
        group_(recorder.new_group()) {}

  std::unique_ptr<Request> start(comm::Message message) override {
    return std::make_unique<Recorder::Recorded>(
        recorder_,
        recorder_.start(std::visit([&](const auto& m) { return describe(m); }, message)));
  }

  void sum_on_host(std::span<double> values) override {
    const Traffic traffic{Pattern::kAllReduce, team_, static_cast<double>(values.size_bytes())};
    recorder_.add({TraceEvent::Kind::kWait, recorder_.start({traffic, group_})});
    recorder_.add({TraceEvent::Kind::kSync});
  }

  std::unique_ptr<Communicator> split(const std::vector<int>& members) override {
    const Team team{static_cast<int>(members.size()),
                    members.size() > 1 ? members[1] - members[0] : 1};
    return std::make_unique<RecordedGroup>(recorder_, (rank() - members[0]) / team.stride, team);
  }

  // Its exchanges go to experts and back, with `copies` as Traffic has it.
  void carry_routed_rows(int64_t copies) { routed_copies_ = copies; }

 private:
  StepTrace::Message of(Pattern pattern, const Tensor& whole) const {
    using enum StepTrace::Payload;
    // Only a bucket of parameters is flat.
    const StepTrace::Payload payload = whole.rows > 1                   ? kActivations
                                       : pattern == Pattern::kAllGather ? kWeights
                                       : whole.dtype == DType::kF32     ? kGradients
                                                                        : kActivations;
    return {{pattern, team_, static_cast<double>(whole.bytes())}, group_, payload};
  }
  StepTrace::Message describe(const comm::AllReduce& m) const {
    return of(Pattern::kAllReduce, m.values);
  }
  StepTrace::Message describe(const comm::AllGather& m) const {
    return of(Pattern::kAllGather, m.whole);
  }
  StepTrace::Message describe(const comm::ReduceScatter& m) const {
    return of(Pattern::kReduceScatter, m.whole);
  }
  StepTrace::Message describe(const comm::Exchange& m) const {
    const bool one_way = m.sends.empty() || m.receives.empty();
    Traffic traffic{one_way ? Pattern::kSend : Pattern::kAllToAll, team_, 0};
    for (const auto& send : m.sends) traffic.bytes += static_cast<double>(send.values.bytes());
    if (routed_copies_ == 0) return {traffic, group_};
    traffic.copies = routed_copies_;
    return {traffic, group_, StepTrace::Payload::kRouted};
  }

  Recorder& recorder_;
  Team team_;
  int group_;
  int64_t routed_copies_ = 0;
};

}  // namespace

StepTrace trace_step(const Setup& setup, int stage, const Software& software) {
  const Layout& layout = setup.layout;
  TrainerSettings brief = setup.settings;
  brief.accum = std::min<int64_t>(brief.accum, StepTrace::kPlaces);
  if (software.routes_once) brief.balance = BalanceScope::kMicroBatch;
  StepTrace result{.layout = layout};
  Recorder recorder(result, brief, software);
  RecordedGroup world(recorder, stage * layout.stage_ranks(), {layout.ranks(), 1});
  const Groups groups(world, layout);
  if (auto* ep = dynamic_cast<RecordedGroup*>(groups.ep.get()))
    ep->carry_routed_rows(software.sends_once_to_a_node ? brief.model.routing().chosen : 1);
  const std::unique_ptr<Model> model = make_model(recorder, groups, brief, Arena::kUnlimited);
  Trainer trainer(*model, brief);
  result.state_bytes = state_memory(model->weights).total();
  recorder.cut();

  const auto direct = [&](bool with_backward, const Trainer::Perform& perform) {
    StepTrace::Sweep& sweep =
        result.sweeps.emplace_back(StepTrace::Sweep{with_backward, recorder.cut()});
    sweep.passes.resize(size_t{2} * layout.vpp * StepTrace::kPlaces);
    const auto pass = [&](int micro, int turn, bool backward) {
      const auto action = [&](Action::Kind kind) {
        return Action{kind, backward, micro, turn * layout.pp + stage};
      };
      const auto hand_over =
          [&](const Action& transfer) {  // The simulator has these by the schedule.
            if (transfer.peer_chunk() < 0 || transfer.peer_chunk() >= layout.chunks()) return;
            perform(transfer);
            if (transfer.kind == Action::Kind::kSend) result.handover = result.messages.back();
            recorder.cut();
          };
      hand_over(action(Action::Kind::kReceive));
      perform(action(Action::Kind::kCompute));
      sweep.passes[StepTrace::Sweep::index_of(
          turn, backward, StepTrace::place_of(micro, brief.accum))] = recorder.cut();
      hand_over(action(Action::Kind::kSend));
    };
    for (int micro = 0; micro < brief.accum; ++micro) {
      for (int turn = 0; turn < layout.vpp; ++turn) pass(micro, turn, false);
      result.kept_bytes = model->arena.in_use();
      for (int turn = layout.vpp; with_backward && turn-- > 0;) pass(micro, turn, true);
    }
  };
  trainer.trace(blank_batches(brief, brief.batch), direct);
  result.after = recorder.cut();
  return result;
}

std::vector<int> first_alike_stages(const Setup& setup) {
  const Layout& layout = setup.layout;
  const ModelConfig& model = setup.settings.model;
  const std::vector<int64_t> bounds = chunk_bounds(model, layout);
  std::map<std::vector<int64_t>, int> firsts;
  std::vector<int> result;
  for (int stage = 0; stage < layout.pp; ++stage) {
    std::vector<int64_t> kinds = {stage == 0 ? 1 : 0, stage == layout.pp - 1 ? 1 : 0};
    for (int chunk = stage; chunk < layout.chunks(); chunk += layout.pp) {
      for (int64_t i = bounds[chunk]; i < bounds[chunk + 1]; ++i) {
        kinds.push_back(std::ranges::find(model.layers, model.layers[i]) - model.layers.begin());
      }
      kinds.push_back(-1);
    }
    result.push_back(firsts.try_emplace(std::move(kinds), stage).first->second);
  }
  return result;
}

}  // namespace weft
