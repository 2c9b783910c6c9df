#include "cluster/plan_files.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/units.h"
#include "data/shape.h"
#include "formats/timeline.h"

namespace weft {
namespace {

constexpr int kPlanFileVersion = 1;

Json link_json(const Link& link, const Machine& machine) {
  if (!link) return nullptr;
  return {{"bytes_per_s", link.bandwidth},
          {"latency_s", link.latency},
          {"count", link.count > 0 ? link.count : machine.devices}};
}

Json machine_json(const Machine& m, int devices) {
  Json tiers = Json::array();
  for (const Tier& tier : m.tiers)
    tiers.push_back({{"devices", tier.devices}, {"oversubscription", tier.oversubscription}});
  return {{"name", m.name},
          {"devices", devices},
          {"nodes", m.nodes},
          {"sockets_per_node", m.sockets},
          {"devices_per_node", m.devices},
          {"device", m.device.name},
          {"memory_gib", m.device.memory / kGiB},
          {"wiring", m.mesh ? "mesh" : "switch"},
          {"peer", link_json(m.peer, m)},
          {"pci", link_json(m.pci, m)},
          {"nic", link_json(m.nic, m)},
          {"rails", m.rails},
          {"can_run", m.device.kind().has_backend()},
          {"tiers", tiers}};
}

// Measured over predicted time, among the runs that are most like a plan. docs/planning.md has
// them.
struct Spread {
  const char* basis;
  double least, most;
};

Spread spread_of(const Setup& setup, const DeviceModel& device) {
  if (device.is_assumed) return {"since this device's efficiencies are only assumed", 0.6, 2.0};
  if (setup.layout.ranks() == 1 && device.kind().is_host)
    return {"as weft's runs on a shared CPU were off", 0.7, 1.3};
  if (setup.layout.ranks() == 1) return {"as weft's runs on one GPU were off", 0.9, 1.1};
  if (setup.settings.model.sparse_layers() > 0)
    return {"as 11 published runs of mixtures were off", 0.77, 1.97};
  return {"as 9 in 10 published runs were off", 0.89, 1.16};
}

bool is_pass(const TimeSpan& span) { return span.work == nullptr && span.message == nullptr; }

}  // namespace

Json plan_json(const Plan& plan, const Machine& machine, const Budget& budget) {
  const auto& [settings, layout] = plan.setup;
  const StepTime& time = plan.time;
  const MemoryPlan& memory = plan.memory;
  const double rate =
      static_cast<double>(settings.capacity() * settings.accum) * layout.dp / time.seconds();
  const Spread spread = spread_of(plan.setup, machine.device);
  Json json = {{"layout", layout.text()},
               {"batch", settings.batch},
               {"accum", settings.accum},
               {"recompute", name_of(settings.recompute)},
               {"step_s", time.seconds()},
               {"range_s", {spread.least * time.seconds(), spread.most * time.seconds()}},
               {"range_basis", spread.basis},
               {"peak_gib", in_gib(memory.total())},
               {"host_gib", in_gib(memory.host)},
               {"fits", static_cast<double>(memory.total()) <= machine.device.memory},
               {"tokens_per_s", rate},
               {"utilization", time.flops / time.seconds() / layout.ranks() /
                                   peak_flops(machine.device, settings.dtype)},
               {"time_s",
                {{"compute", time.compute},
                 {"communication", time.communication},
                 {"bubble", time.bubble},
                 {"host", time.host}}},
               {"memory_gib",
                {{"weights", in_gib(memory.weights)},
                 {"gradients", in_gib(memory.gradients)},
                 {"optimizer", in_gib(memory.optimizer)},
                 {"activations", in_gib(memory.arena)},
                 {"workspace", in_gib(memory.workspace)}}}};
  if (budget.tokens == 0) return json;
  json["total_s"] = budget.tokens / rate;
  if (budget.price > 0) json["cost"] = budget.tokens / rate / 3600 * layout.ranks() * budget.price;
  return json;
}

std::string describe_range(const Json& plan) {
  return fmt::format("{:.3g} to {:.3g} s a step, {}", plan["range_s"][0].get<double>(),
                     plan["range_s"][1].get<double>(), plan["range_basis"].get<std::string>());
}

void write_plan_file(const Path& folder, const std::string& model, const Json& plans,
                     const Plan& first, const Machine& machine) {
  const auto& [settings, layout] = first.setup;
  Json passes = Json::array();
  Simulation(first.setup, machine.software).time(machine, [&](const TimeSpan& span) {
    if (!is_pass(span)) return;
    passes.push_back({{"stage", span.stage},
                      {"backward", span.kind == TimeSpan::Kind::kBackward},
                      {"micro_batch", span.micro_batch},
                      {"chunk", span.chunk},
                      {"start_s", span.start},
                      {"end_s", span.end}});
  });
  make_folder(folder);
  const Json file = {{"version", kPlanFileVersion},
                     {"model", model},
                     {"objective", settings.objective->name},
                     {"seq", settings.seq()},
                     {"global_batch", settings.batch * settings.accum * layout.dp},
                     {"machine", machine_json(machine, layout.ranks())},
                     {"plans", plans},
                     {"passes", passes}};
  write_file(folder / "plan.json", to_json_line(file) + "\n");
}

void write_simulated_timeline(const Path& path, const Setup& setup, const Machine& machine) {
  constexpr const char* kPatterns[] = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all",
                                       "send"};
  TimelineFile file(path);
  Simulation(setup, machine.software).time(machine, [&](const TimeSpan& span) {
    const auto add = [&](std::string_view track, std::string_view name, const std::string& detail) {
      file.add({fmt::format("stage {}", span.stage), track, name, span.start, span.end, detail});
    };
    if (is_pass(span)) {
      add("queue", span.kind == TimeSpan::Kind::kBackward ? "backward" : "forward",
          fmt::format("micro-batch {}, chunk {}", span.micro_batch, span.chunk));
    } else if (span.work != nullptr) {
      add("queue", span.work->name,
          fmt::format("{} {}", name_of(span.work->dtype), fmt::join(span.work->shape, " × ")));
    } else if (span.message->payload == StepTrace::Payload::kOffloaded) {
      add(fmt::format("group {}: the host", span.message->group), "offload",
          format_bytes(static_cast<int64_t>(span.message->traffic.bytes)));
    } else {
      const auto& [pattern, team, bytes, copies] = span.message->traffic;
      add(fmt::format("group {}: {} ranks, {} apart", span.message->group, team.size, team.stride),
          kPatterns[static_cast<int>(pattern)], format_bytes(static_cast<int64_t>(bytes)));
    }
  });
  file.commit();
}

}  // namespace weft
