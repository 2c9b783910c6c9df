#include "cli/trace_options.h"

#include "backends/trace/trace.h"
#include "core/error.h"

namespace weft::cli {

void TraceOptions::declare(Options& options) {
  options.add("--dump", dump, "Write what each operation computes into this folder, as .npy");
  options
      .add("--dump-names", dump_names,
           "Only tensors with one of these in their names; * is a wildcard")
      .comma_separated();
  options.add("--dump-steps", dump_steps, "Only these steps; 0 is all outside them (default: 0,1)")
      .comma_separated()
      .within(0);
  options.flag("--profile", profile, "Print each operation's time and speed at the end");
  options.add("--timeline", timeline, "Profile, and write a trace for Perfetto to this file");
  options.flag("--log-ops", log_ops, "Say each operation and its shapes");
}

std::unique_ptr<Backend> TraceOptions::wrap(std::unique_ptr<Backend> backend, int rank,
                                            int ranks) const {
  if (dump.empty() && !(dump_names.empty() && dump_steps.empty()))
    refuse("--dump-names and --dump-steps need --dump DIR.");
  // The profile is innermost, so that it times nothing of the others.
  if (rank == 0 && (profile || !timeline.empty()))
    backend = trace::with_profile(std::move(backend), timeline, summary);
  if (!dump.empty()) {
    trace::DumpSettings settings{ranks > 1 ? Path(dump) / fmt::format("rank-{}", rank) : Path(dump),
                                 dump_names};
    if (!dump_steps.empty()) settings.steps = dump_steps;
    backend = trace::with_dump(std::move(backend), std::move(settings));
  }
  if (rank == 0 && log_ops) backend = trace::with_log(std::move(backend));
  return backend;
}

}  // namespace weft::cli
