// The entry points of libnccl-tuner-weft.so.

#include "cluster/tuner/tuner.h"

namespace weft {
namespace {

using nccl::guarded;

// A file that can't be read is an error: a rank that went on without it would disagree with the
// rest.
void init(size_t ranks, size_t nodes, nccl::Logger logger, void** context) {
  *context = nullptr;
  nccl::logger = logger;
  if (nodes < 1 || ranks < nodes) refuse("{} ranks can't be on {} nodes.", ranks, nodes);
  const char* name = std::getenv("WEFT_MACHINE");
  if (name == nullptr || *name == '\0') {
    nccl::warn("WEFT_MACHINE names no preset or machine file, so NCCL tunes itself.");
    return;
  }
  try {
    *context = new Tuner(load_machine(name), ranks, nodes);
  } catch (const InputError& error) {
    refuse("WEFT_MACHINE: {}", error.what());
  }
}

void init_v5(void** context, uint64_t /*communicator*/, size_t ranks, size_t nodes,
             nccl::Logger logger, void* /*nvlink_domains*/, void* /*constants*/) {
  init(ranks, nodes, logger, context);
}

void choose_v3(void* context, nccl::Collective collective, size_t bytes, int /*grouped*/,
               float** table, int algorithms, int protocols, int* /*channels*/) {
  if (context == nullptr) return;
  const std::span entries(reinterpret_cast<float*>(table), size_t(algorithms) * protocols);
  static_cast<Tuner*>(context)->choose(collective, bytes, entries, protocols);
}

void choose(void* context, nccl::Collective collective, size_t bytes, int grouped, float** table,
            int algorithms, int protocols, int /*is_registered*/, int* channels) {
  choose_v3(context, collective, bytes, grouped, table, algorithms, protocols, channels);
}

void finalize(void* context) { delete static_cast<Tuner*>(context); }

}  // namespace

WEFT_PLUGIN const nccl::TunerV5 ncclTunerPlugin_v5 = {nccl::kPluginName, guarded<init_v5>,
                                                      guarded<choose>, guarded<finalize>};
WEFT_PLUGIN const nccl::TunerV4 ncclTunerPlugin_v4 = {nccl::kPluginName, guarded<init>,
                                                      guarded<choose>, guarded<finalize>};
WEFT_PLUGIN const nccl::TunerV3 ncclTunerPlugin_v3 = {nccl::kPluginName, guarded<init>,
                                                      guarded<choose_v3>, guarded<finalize>};

}  // namespace weft
