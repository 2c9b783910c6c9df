#include "cluster/simulator.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "cluster/links.h"
#include "core/error.h"

namespace weft {
namespace {

using Payload = StepTrace::Payload;
using Events = StepTrace::Events;

constexpr int64_t kMostSimulatedTokens = 1 << 24;  // In a micro-batch.

// The cost of each of a trace's operations and messages. The last message is the transfer between
// stages.
struct Prices {
  Prices(const StepTrace& trace, const Machine& machine) {
    const Software& software = machine.software;
    const double imbalance = trace.layout.ep > 1 ? software.imbalance : 1;
    const double ring = 1 + software.ring_attention * std::log2(trace.layout.cp);
    for (const Work& work : trace.works) {
      const bool is_attention = work.family() == OperationFamily::kAttention;
      seconds.push_back(seconds_of(work, machine.device, software) *
                        (work.groups > 0 ? imbalance : 1) * (is_attention ? ring : 1));
      // Attention's backward computes the scores again.
      const double counted = work.name == "attention_backward" ? 0.8 : 1;
      flops.push_back(work.family() == OperationFamily::kMemoryBound ? 0 : counted * work.amount);
    }
    std::map<std::tuple<Pattern, int, double>, MessageCost> known;
    const auto add = [&](const StepTrace::Message& message) {
      Traffic traffic = message.traffic;
      if (message.payload == Payload::kGradients) traffic.bytes *= software.gradient_bytes / 4.0;
      if (message.payload == Payload::kRouted) traffic.bytes *= imbalance;
      const auto [entry, fresh] =
          known.try_emplace({traffic.pattern, message.group, traffic.bytes});
      if (fresh && traffic.bytes > 0) {
        entry->second = message.payload == Payload::kOffloaded
                            ? MessageCost{machine.offload_seconds(traffic.bytes)}
                            : collective_cost(machine, traffic);
      }
      messages.push_back(entry->second);
    };
    std::ranges::for_each(trace.messages, add);
    add(trace.handover);
  }

  std::vector<double> seconds, flops;
  std::vector<MessageCost> messages;
};

bool is_waited_for_at_once(const Events& events, size_t start) {
  return start + 1 < events.size() && events[start + 1].kind == TraceEvent::Kind::kWait &&
         events[start + 1].index == events[start].index;
}

// Of a message that compute waits for at once.
double share_waited_for(const StepTrace& trace, int message, const Software& software) {
  if (trace.messages[message].payload != Payload::kRouted) return software.blocking;
  return trace.layout.vpp > 1 ? software.interleaved_routing : 1;
}

// When a stage's result was ready, and when it reached the stage that needs it.
struct Delivery {
  double sent = -1, arrived = -1;
};

// A rank's host, its device's queue and its links, each with a clock.
class SimulatedRank {
 public:
  SimulatedRank(int stage, const StepTrace& trace, const Prices& prices, const Software& software,
                const SpanSink& sink)
      : stage_(stage),
        trace_(trace),
        prices_(prices),
        software_(software),
        sink_(sink),
        links_(trace.groups, prices.messages.size(), message_observer()) {}

  void play(const Events& events, bool counts_flops = true, bool backward = false) {
    for (size_t i = 0; i < events.size(); ++i) {
      const auto [kind, index] = events[i];
      if (kind == TraceEvent::Kind::kSync) {
        host_ = std::max(host_, device_);
      } else if (kind == TraceEvent::Kind::kWait) {
        pass_time(time_.communication, links_.wait(device_, index));
      } else if (kind == TraceEvent::Kind::kStart) {
        const bool blocks = is_waited_for_at_once(events, i);
        if (trace_.messages[index].payload == Payload::kRouted)
          dispatch(software_.routing_dispatch);
        start(index, trace_.messages[index].group,
              blocks ? share_waited_for(trace_, index, software_) : 1);
        // Copies to and from the host have engines of their own.
        if (!blocks && trace_.messages[index].payload != Payload::kOffloaded) yield_to(index);
      } else {
        dispatch(software_.dispatch * (backward && kind == TraceEvent::Kind::kCompute
                                           ? software_.backward_dispatch
                                           : 1) +
                 software_.expert_dispatch * static_cast<double>(trace_.works[index].groups));
        const double end = device_ + prices_.seconds[index];
        if (sink_)
          sink_({.kind = TimeSpan::Kind::kOperation,
                 .stage = stage_,
                 .start = device_,
                 .end = end,
                 .work = &trace_.works[index]});
        pass_time(time_.compute, end);
        if (kind == TraceEvent::Kind::kCompute && counts_flops) time_.flops += prices_.flops[index];
      }
    }
  }

  void play_pass(const Action& action, const Events& events, bool counts_flops) {
    if (software_.per_pass > 0) host_ = now() + software_.per_pass;
    const double start = std::max(device_, host_);
    play(events, counts_flops, action.backward);
    if (sink_)
      sink_({action.backward ? TimeSpan::Kind::kBackward : TimeSpan::Kind::kForward, stage_, start,
             device_, action.micro_batch, action.chunk});
  }

  Delivery send() {
    const auto index = static_cast<int>(trace_.messages.size());
    start(index, trace_.handover.group, 1);
    const Delivery delivery{device_, links_.expected_end(trace_.handover.group)};
    yield_to(index);
    return delivery;
  }

  // The host waits too: it can't get a whole pass ahead of the device.
  void receive(const Delivery& delivery) {
    pass_time(time_.bubble, delivery.sent);
    pass_time(time_.communication, delivery.arrived);
    host_ = std::max(host_, device_);
  }

  double now() const { return std::max(host_, device_); }
  const StepTime& time() const { return time_; }

 private:
  void pass_time(double& account, double until) {
    if (until > device_) account += until - std::exchange(device_, until);
  }
  void dispatch(double seconds) { pass_time(time_.host, host_ += seconds); }
  void start(int message, int group, double scale) {
    const auto [seconds, inner, outer] = prices_.messages[message];
    if (seconds == 0) return;
    dispatch(software_.message_dispatch);
    links_.start(device_, message, group, {seconds * scale, inner * scale, outer * scale});
  }
  // An overlapped message takes some of the device's compute units and bandwidth.
  void yield_to(int message) {
    pass_time(time_.communication, device_ + software_.exposed * prices_.messages[message].seconds);
  }

  SharedLinks::Observer message_observer() const {
    if (!sink_) return {};
    return [&sink = sink_, &all = trace_, stage = stage_](int index, int, double start,
                                                          double end) {
      sink({.kind = TimeSpan::Kind::kMessage,
            .stage = stage,
            .start = start,
            .end = end,
            .message = index < std::ssize(all.messages) ? &all.messages[index] : &all.handover});
    };
  }

  int stage_;
  const StepTrace& trace_;
  const Prices& prices_;
  const Software& software_;
  const SpanSink& sink_;
  SharedLinks links_;
  double host_ = 0, device_ = 0;
  StepTime time_;
};

// After this many micro-batches a pipeline is in its steady state, and each further one adds the
// same time.
int64_t enough_micro_batches(const Layout& layout) {
  return round_up(std::max(16, 4 * layout.pp), layout.pp);
}

}  // namespace

Simulation::Simulation(Setup setup, const Software& software) : setup_(std::move(setup)) {
  if (setup_.settings.capacity() > kMostSimulatedTokens) {
    refuse("--batch × --seq is {} tokens, and the most is {}. Lower --batch, and raise --accum.",
           setup_.settings.capacity(), kMostSimulatedTokens);
  }
  for (const int first : first_alike_stages(setup_)) {
    stages_.push_back(first < std::ssize(stages_)
                          ? stages_[first]
                          : std::make_shared<const StepTrace>(trace_step(setup_, first, software)));
  }
}

StepTime Simulation::time(const Machine& machine, const SpanSink& sink) const {
  const int64_t wanted = setup_.settings.accum;
  const auto enough = static_cast<int>(enough_micro_batches(setup_.layout));
  if (wanted <= 2 * enough) return play(machine, static_cast<int>(wanted), sink);
  const int fewer = enough - setup_.layout.pp;
  const StepTime shorter = play(machine, fewer, {});
  StepTime result = play(machine, enough, sink);
  for (const auto part : {&StepTime::compute, &StepTime::communication, &StepTime::bubble,
                          &StepTime::host, &StepTime::flops}) {
    result.*part += (result.*part - shorter.*part) / (enough - fewer) * (wanted - enough);
  }
  return result;
}

StepTime Simulation::play(const Machine& machine, int micro_batches, const SpanSink& sink) const {
  const Layout& layout = setup_.layout;
  std::map<const StepTrace*, Prices> prices;
  std::deque<SimulatedRank> ranks;
  for (int s = 0; s < layout.pp; ++s) {
    const StepTrace& own = *stages_[s];
    ranks.emplace_back(s, own, prices.try_emplace(&own, own, machine).first->second,
                       machine.software, sink);
  }
  const auto meet = [&] {
    const double latest = std::ranges::max_element(ranks, {}, &SimulatedRank::now)->now();
    for (SimulatedRank& rank : ranks) rank.receive({latest, latest});
  };

  for (size_t number = 0; number < stages_[0]->sweeps.size(); ++number) {
    const bool with_backward = stages_[0]->sweeps[number].with_backward;
    const auto schedule = make_schedule(layout, micro_batches, with_backward);
    std::vector<Delivery> deliveries(size_t{2} * micro_batches * layout.chunks());
    const auto delivery = [&](const Action& a, int chunk) -> Delivery& {
      return deliveries[(int64_t{a.micro_batch} * layout.chunks() + chunk) * 2 +
                        (a.backward ? 1 : 0)];
    };
    // False while the action's input has not been sent.
    const auto perform = [&](int s, const Action& a) {
      if (a.kind == Action::Kind::kSend) delivery(a, a.peer_chunk()) = ranks[s].send();
      if (a.kind != Action::Kind::kCompute) return true;
      if (a.chunk != (a.backward ? layout.chunks() - 1 : 0)) {
        if (delivery(a, a.chunk).sent < 0) return false;
        ranks[s].receive(delivery(a, a.chunk));
      }
      const size_t pass = StepTrace::Sweep::index_of(
          a.chunk / layout.pp, a.backward, StepTrace::place_of(a.micro_batch, micro_batches));
      ranks[s].play_pass(a, stages_[s]->sweeps[number].passes[pass], with_backward);
      return true;
    };
    for (int s = 0; s < layout.pp; ++s) ranks[s].play(stages_[s]->sweeps[number].before);
    std::vector<size_t> done(layout.pp);
    for (bool moved = true; std::exchange(moved, false);) {
      for (int s = 0; s < layout.pp; ++s) {
        for (; done[s] < schedule[s].size() && perform(s, schedule[s][done[s]]); ++done[s])
          moved = true;
      }
    }
    if (!with_backward) meet();  // The ranks sum their routing statistics here.
  }
  for (int s = 0; s < layout.pp; ++s) ranks[s].play(stages_[s]->after);
  meet();

  StepTime mean;
  for (const SimulatedRank& rank : ranks) {
    for (const auto part :
         {&StepTime::compute, &StepTime::communication, &StepTime::bubble, &StepTime::host}) {
      mean.*part += rank.time().*part / layout.pp;
    }
    mean.flops += rank.time().flops * layout.stage_ranks();
  }
  return mean;
}

Demand demand_of(const StepTrace& trace, const Machine& machine) {
  const Prices prices(trace, machine);
  Demand demand;
  for (const bool backward : {false, true}) {
    const Events& events =
        trace.sweeps.back()
            .passes[StepTrace::Sweep::index_of(0, backward, StepTrace::Place::kLast)];
    for (size_t i = 0; i < events.size(); ++i) {
      const auto [kind, index] = events[i];
      if (kind == TraceEvent::Kind::kCompute || kind == TraceEvent::Kind::kRecompute)
        demand.busy += prices.seconds[index];
      if (kind != TraceEvent::Kind::kStart || trace.messages[index].payload == Payload::kOffloaded)
        continue;
      const MessageCost& cost = prices.messages[index];
      const Payload payload = trace.messages[index].payload;
      if (payload == Payload::kWeights || payload == Payload::kGradients) {
        demand.sharding += cost.seconds;
        demand.sharding_on_network += cost.outer;
      } else if (is_waited_for_at_once(events, i)) {
        // The trace may stand for a layout with vpp.
        const Software& software = machine.software;
        demand.busy += cost.seconds * (payload == Payload::kRouted
                                           ? std::min(1.0, software.interleaved_routing)
                                           : software.blocking);
      }
    }
  }
  return demand;
}

MemoryPlan peak_memory(const Setup& setup, const DeviceModel& device, double enough) {
  const Layout& layout = setup.layout;
  TrainerSettings settings = setup.settings;
  if (layout.pp > 1) settings.accum = std::min(settings.accum, enough_micro_batches(layout));
  const std::vector<int> firsts = first_alike_stages(setup);
  MemoryPlan most;
  // Among identical stages, the first has the most micro-batches in flight.
  for (int stage = 0; stage < layout.pp && static_cast<double>(most.total()) <= enough; ++stage) {
    if (firsts[stage] != stage) continue;
    const MemoryPlan own =
        plan_memory(settings, {layout, stage * layout.stage_ranks()}, {.name = device.backend});
    const int64_t host = std::max(own.host, most.host);
    if (own.total() > most.total()) most = own;
    most.host = host;
  }
  return most;
}

}  // namespace weft
