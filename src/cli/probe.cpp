#include "cluster/probe.h"

#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/ranked_command.h"
#include "core/error.h"
#include "core/log.h"
#include "fabric/nic.h"
#include "session/worker.h"

namespace weft::cli {
namespace {

constexpr std::string_view kOpening = "# Measured by weft probe.";

class Probe : public RankedCommand {
 public:
  void declare(Options& options) override {
    options.add("--out", &out_, "The machine file to write (default: standard output)");
    options.take(job_options(config_), {"Device", "Ranks"});
  }

  void run_rank(Rendezvous* rendezvous) override {
    Worker worker(config_, rendezvous);
    std::optional<AtomicFile> file;  // Opened first, so that a bad name wastes no measuring.
    require_replaceable(out_, {kOpening}, "a file from weft probe");
    if (worker.leads() && !out_.empty()) file.emplace(out_);
    const Machine machine = worker.probe();
    if (!worker.leads()) return;

    std::string text = fmt::format("{} Edit `nodes` and [nic] to plan for more of these.\n{}",
                                   kOpening, format_machine(machine));
    const NicList found = list_nics();
    for (const Nic& nic : found.nics) note("{}", describe(nic));
    if (found.nics.empty()) note("no NICs: {}", found.why_none);
    if (machine.devices > 1 && rendezvous == nullptr) {
      note("the links between the {0} devices were not measured. For that, add --ranks {0}.",
           machine.devices);
    }
    if (file) {
      file->write(text);
      file->commit();
    }
    const DeviceModel& d = machine.device;
    print(
        {{"file", out_},
         {"device", d.name},
         {"nodes", machine.nodes},
         {"devices_per_node", machine.devices},
         {"memory_gib", d.memory / kGiB},
         {"memory_bytes_per_s", d.bandwidth},
         {"fp32_flops_per_s", d.fp32},
         {"bf16_flops_per_s", d.bf16},
         {"nics", machine.nic_names}},
        !file
            ? text
            : fmt::format(
                  "{}: {} × {}, {:.4g} TFLOP/s in fp32 and {:.4g} in bf16, {:.0f} GB/s, {:.1f} GiB",
                  out_, machine.nodes * machine.devices, d.name, d.fp32 / 1e12, d.bf16 / 1e12,
                  d.bandwidth / 1e9, d.memory / kGiB));
  }

 private:
  std::string out_;
};

}  // namespace

std::unique_ptr<Command> probe_command() { return std::make_unique<Probe>(); }

}  // namespace weft::cli
