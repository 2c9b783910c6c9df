// The refusal of a job that doesn't fit, with the settings that would.

#include <fmt/format.h>

#include <bit>

#include "core/error.h"
#include "core/units.h"
#include "session/memory_fit.h"
#include "session/memory_options.h"

namespace weft {
namespace {

struct Alternative {
  std::string options;
  TrainerSettings settings;
  MeshCoordinate place;
};

// With all that may leave the device on the host.
Alternative with_offloading(Alternative other) {
  TrainerSettings& s = other.settings;
  s.offload = {s.recompute == Recompute::kFull, s.learns, !s.generates};
  other.options += fmt::format(" --offload {}", fmt::join(names_of(s.offload), ","));
  return other;
}

// Each list goes from the mildest change to the harshest.
std::vector<std::vector<Alternative>> alternatives(const TrainerSettings& given,
                                                   const MeshCoordinate& place, bool may_offload) {
  const auto smaller_batches = [&](const Alternative& base) {
    std::vector<Alternative> list;
    for (int64_t parts = 2; parts <= std::min(given.batch, kMostMicroBatches / given.accum);
         ++parts) {
      if (given.batch % parts != 0) continue;
      Alternative next = base;
      next.settings.batch /= parts;
      next.settings.accum *= parts;
      next.options += fmt::format(" --batch {}", next.settings.batch);
      if (given.learns) next.options += fmt::format(" --accum {}", next.settings.accum);
      list.push_back(std::move(next));
    }
    return list;
  };
  const Alternative same{"", given, place};
  std::vector<std::vector<Alternative>> lists = {smaller_batches(same)};
  if (!given.learns) return lists;
  Alternative selective{" --recompute selective", given, place};
  selective.settings.recompute = Recompute::kSelective;
  Alternative full{given.recompute == Recompute::kFull ? "" : " --recompute full", given, place};
  full.settings.recompute = Recompute::kFull;
  lists.push_back({full});
  if (given.recompute == Recompute::kNone) lists.back().insert(lists.back().begin(), selective);
  if (given.mlp_tile == 0 && given.capacity() > kUsualMlpTile) {
    full.options += fmt::format(" --mlp-tile {}", kUsualMlpTile);
    full.settings.mlp_tile = kUsualMlpTile;
    lists.back().push_back(full);
  }
  if (may_offload) lists.back().push_back(with_offloading(full));

  std::vector<Alternative> stronger = {full};
  if (place.layout.dp > 1 && place.layout.zero < 3) {
    stronger.push_back(full);
    stronger.back().place.layout.zero = 3;
    stronger.back().options += " --layout " + stronger.back().place.layout.text();
  }
  if (given.lora.rank == 0) {
    stronger.push_back(stronger.back());
    stronger.back().settings.lora = {.rank = 16, .alpha = 32};
    stronger.back().options += " --lora 16";
  }
  if (!given.model.quantization.packing && !is_fp8(given.dtype)) {
    stronger.push_back(stronger.back());
    stronger.back().settings.model.quantization = {kNf4Packing};
    stronger.back().options += " --quantize nf4";
  }
  for (const Alternative& base : stronger) {
    lists.push_back(smaller_batches(base));
    lists.back().insert(lists.back().begin(), base);
    if (may_offload) lists.back().push_back(with_offloading(lists.back().back()));
  }
  return lists;
}

// These cut the longest examples.
std::vector<Alternative> shorter_rows(const TrainerSettings& given, const MeshCoordinate& place) {
  std::vector<Alternative> list;
  for (uint64_t seq = std::bit_ceil<uint64_t>(given.seq()) / 2; seq >= 256; seq /= 2) {
    list.push_back({fmt::format(" --seq {}", seq), given, place});
    list.back().settings.row_tokens = static_cast<int64_t>(seq) * given.sequences_in_row();
  }
  return list;
}

}  // namespace

MemoryPlan require_memory(const TrainerSettings& settings, const MeshCoordinate& place,
                          const DeviceInfo& device) {
  if (settings.capacity() > kMostMicroBatchTokens) {
    refuse(
        "--batch × --seq is {} tokens, more memory than any device has. Lower --batch, and raise "
        "--accum.",
        settings.capacity());
  }
  if (settings.generates && settings.offload.weights) {
    refuse(
        "generating replies reads all the weights for each token, so they can't be offloaded. "
        "Leave "
        "`weights` out of --offload.");
  }
  const MemoryPlan plan = plan_memory(settings, place, device);
  if (!plan.fits_host(device)) {
    refuse("--offload needs {} of the host's memory{}, and {} is free for this rank. Offload less.",
           format_bytes(plan.host + (device.uses_host_memory ? plan.total() : 0)),
           device.uses_host_memory ? " with the rest of the job" : "",
           format_bytes(device.host_memory));
  }
  if (plan.total() <= device.memory) return plan;

  // Small limits need more digits.
  const auto gib = [digits = device.memory < kGiB ? 4 : 1](int64_t bytes) {
    return fmt::format("{:.{}f}", in_gib(bytes), digits);
  };
  std::vector<std::string> fixes;
  std::string short_of_host;
  const auto add_first_that_fits = [&](const std::vector<Alternative>& list) {
    for (const Alternative& other : list) {
      const MemoryPlan own = plan_memory(other.settings, other.place, device);
      if (own.total() > device.memory) continue;
      if (own.fits_host(device))
        return fixes.push_back(fmt::format("{} ({})", other.options, gib(own.total())));
      if (!short_of_host.empty() || !fixes.empty()) continue;
      short_of_host =
          fmt::format(" With{}, it would take {} of the host's memory, of which {} is free.",
                      other.options, format_bytes(own.host), format_bytes(device.host_memory));
    }
  };
  const std::vector<std::vector<Alternative>> lists =
      alternatives(settings, place, !device.uses_host_memory);
  const size_t mild = std::min<size_t>(lists.size(), 2);  // These leave the results unchanged.
  for (size_t i = 0; i < mild; ++i) add_first_that_fits(lists[i]);
  if (fixes.empty()) {
    for (size_t i = mild; i < lists.size() && fixes.empty(); ++i) add_first_that_fits(lists[i]);
    add_first_that_fits(shorter_rows(settings, place));
  }
  refuse("this job needs {} GiB and {} has {}. {}{}", gib(plan.total()), device.name,
         gib(device.memory),
         fixes.empty()
             ? fmt::format("Its weights and their state alone take {}: use a smaller --seq or "
                           "model, or more devices with --layout zero=3.",
                           gib(plan.state()))
             : fmt::format("It fits with{}.", fmt::join(fixes, " or")),
         short_of_host);
}

}  // namespace weft
