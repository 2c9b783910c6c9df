#include "cluster/planner.h"

#include <nlohmann/json.hpp>

#include "cluster/lower_bounds.h"
#include "core/units.h"
#include "model/layout_check.h"
#include "support/testing.h"

namespace weft {
namespace {

TrainerSettings small_job(const char* family, int layers, int vocab = 4096) {
  const Json config = {
      {"model_type", family},     {"vocab_size", vocab},       {"num_hidden_layers", layers},
      {"hidden_size", 2048},      {"intermediate_size", 8192}, {"num_attention_heads", 16},
      {"num_key_value_heads", 2}, {"num_local_experts", 4},    {"num_experts_per_tok", 2}};
  return {
      .model = read_config(Settings(config, "config")), .dtype = DType::kBF16, .row_tokens = 256};
}

// Only compute takes time.
Machine ideal_machine(int devices) {
  Machine machine = load_machine("dgx-h100").for_job(devices);
  machine.software = {.dispatch = 0, .message_dispatch = 0, .exposed = 0};
  machine.device.bf16 = 1e9;
  machine.device.units = 0;  // None is ever idle.
  return machine;
}

TEST(Simulator, APipelinesBubbleIsTheTextbooks) {
  for (const int vpp : {1, 2}) {
    weft::Setup setup{small_job("llama", 8, 8), {.pp = 4, .vpp = vpp, .even = 1}};
    setup.settings.accum = 8;
    const StepTime time = Simulation(setup, {}).time(ideal_machine(4));
    // The head, padded to 128 rows, adds under 0.5% of a block to the last stage.
    EXPECT_NEAR(time.bubble / time.compute, 3.0 / 8 / vpp, 0.005);
  }
}

TEST(Simulator, CountsTheModelsOwnArithmetic) {
  weft::Setup setup{small_job("llama", 4), {.dp = 2, .tp = 2, .pp = 2}};
  setup.settings.accum = 3;
  setup.settings.recompute = Recompute::kFull;
  const double weights = 4 * 2048.0 * (2 * 2048 + 2 * 256 + 3 * 8192) + 4096 * 2048;
  const double attention = 4 * 6 * 2048 * 257.0;  // Twelve FLOPs for each value and earlier token.
  for (const int cp : {1, 4}) {
    setup.layout.cp = cp;
    EXPECT_NEAR(Simulation(setup, {}).time(ideal_machine(8 * cp)).flops,
                6 * 256 * (6 * weights + attention), 1);
  }
}

TEST(Simulator, ManyMicroBatchesAreExtrapolatedExactly) {
  const Machine machine = load_machine("dgx-h100").for_job(16);
  const auto seconds = [&](int accum) {
    weft::Setup setup{small_job("llama", 4), {.dp = 8, .pp = 2, .zero = 1}};
    setup.settings.accum = accum;
    return Simulation(setup, {}).time(machine).seconds();
  };
  // Up to 32 are played through.
  EXPECT_NEAR(seconds(1000), seconds(32) + (seconds(32) - seconds(30)) / 2 * 968, 1e-6);
}

TEST(Simulator, OnlyTheFirstMicroBatchOverwritesGradients) {
  for (const int accum : {1, 2, 5}) {
    weft::Setup setup{small_job("llama", 3)};
    setup.settings.accum = accum;
    int overwrites = 0;
    Simulation(setup, {}).time(ideal_machine(1), [&](const TimeSpan& span) {
      if (span.work != nullptr && span.work->name == "matmul_atb") ++overwrites;
    });
    EXPECT_EQ(overwrites, 3 * 4);  // A block has four matrices.
  }
}

TEST(Simulator, GradientsAreReducedBehindTheBackwardPass) {
  Machine machine = load_machine("dgx-h100").for_job(16);
  weft::Setup setup{small_job("llama", 16), {.dp = 16}};
  setup.settings.batch = 64;
  double on_links = 0;
  const StepTime time = Simulation(setup, {}).time(machine, [&](const TimeSpan& span) {
    if (span.message != nullptr) on_links += span.end - span.start;
  });
  EXPECT_GT(time.communication, machine.software.exposed * on_links);
  EXPECT_LT(time.communication, on_links / 4);
}

TEST(Simulator, UnevenRoutingSlowsOnlyExpertParallelism) {
  for (const int ep : {1, 4}) {
    Machine machine = load_machine("dgx-h100").for_job(4);
    weft::Setup setup{small_job("mixtral", 2), {.dp = 4, .ep = ep}};
    setup.settings.batch = 32;
    const Simulation simulation(setup, {});
    const StepTime even = simulation.time(machine);
    machine.software.imbalance = 2;
    const StepTime uneven = simulation.time(machine);
    EXPECT_EQ(uneven.compute > even.compute, ep > 1);
    EXPECT_EQ(uneven.communication > even.communication, ep > 1);
  }
}

TEST(Collectives, ATokenCrossesToANodeOnce) {
  const Machine machine = load_machine("dgx-h100").for_job(16);
  Traffic traffic{Pattern::kAllToAll, {16, 1}, 1e9};
  const double apart = collective_cost(machine, traffic).outer;
  traffic.copies = 8;
  // Half of eight copies would cross. One does, unless all of the token's experts are at home.
  EXPECT_NEAR(collective_cost(machine, traffic).outer / apart, (1 - 1.0 / 256) / 4, 1e-9);
}

TEST(Collectives, HashedFlowsCollideOnUplinks) {
  Machine machine = load_machine("grand-teton").for_job(64);
  const Traffic traffic{Pattern::kAllToAll, {64, 1}, 1e9};
  const auto seconds_with = [&](int flows) {
    for (Tier& tier : machine.tiers) tier.hashed_flows = flows;
    return collective_cost(machine, traffic).seconds;
  };
  EXPECT_GT(seconds_with(1), seconds_with(16));
  EXPECT_GT(seconds_with(16), seconds_with(0));
}

TEST(Planner, NoCandidateBeatsItsLowerBounds) {
  const char* const machines[] = {"dgx-h100", "aws-p5", "gaudi2"};
  const char* const stacks[] = {"megatron-2021", "megatron-core", "torchtitan-async-tp"};
  int checked = 0;
  for (uint64_t seed = 0; checked < 200; ++seed) {
    const RandomKey random = RandomKey().with(seed);
    int draw = 0;
    const auto pick = [&](int count) { return static_cast<int>(random.bits(draw++) % count); };
    weft::Setup setup{small_job(pick(2) == 0 ? "llama" : "mixtral", 5 + pick(4)),
                      {.dp = 1 << pick(5),
                       .tp = 1 << pick(2),
                       .pp = 1 << pick(3),
                       .ep = 1 << pick(2),
                       .vpp = 1 + pick(2),
                       .zero = pick(4),
                       .sp = pick(2),
                       .cp = 1 << pick(2),
                       .fold = pick(2)}};
    auto& [settings, layout] = setup;
    settings.batch = 1 << pick(5);
    settings.accum = 1 << pick(7);
    settings.recompute = static_cast<Recompute>(pick(3));
    settings.lora.rank = pick(4) == 0 ? 8 : 0;
    if (!layout_problem(settings.model, layout, settings.accum).empty()) continue;
    Machine machine = load_machine(machines[pick(3)]).for_job(layout.ranks());
    if (pick(2) == 0) machine.software = load_software(stacks[pick(3)]);
    const Plan plan = predict(setup, machine);
    LowerBounds bounds(settings.model, machine);
    EXPECT_LE(bounds.seconds(setup), plan.time.seconds()) << seed << ": " << layout.text();
    EXPECT_LE(bounds.rough_seconds(setup), plan.time.seconds()) << seed << ": " << layout.text();
    EXPECT_LE(bounds.bytes(setup), plan.memory.total()) << seed << ": " << layout.text();
    ++checked;
  }
}

TEST(Planner, PruningLosesNothing) {
  struct Case {
    const char *family, *machine;
    int layers, devices, rows;
    double gib;
  };
  for (const Case& c : {Case{"llama", "dgx-h100", 4, 4, 4, 78},
                        {"llama", "aws-p5", 3, 16, 16, 1},
                        {"mixtral", "gaudi2", 2, 4, 4, 3.5}}) {
    Machine machine = load_machine(c.machine).for_job(c.devices);
    machine.device.memory = c.gib * kGiB;
    Search search{small_job(c.family, c.layers), c.devices, c.rows, 3};
    const std::vector<Plan> pruned = best_plans(search, machine);
    search.exhaustive = true;
    const std::vector<Plan> all = best_plans(search, machine);
    ASSERT_EQ(pruned.size(), 3) << c.machine;
    ASSERT_EQ(all.size(), 3);
    for (size_t i = 0; i < all.size(); ++i) {
      EXPECT_EQ(pruned[i].setup.layout.text(), all[i].setup.layout.text());
      EXPECT_EQ(pruned[i].time.seconds(), all[i].time.seconds());
      EXPECT_LE(pruned[i].memory.total(), machine.device.memory);
    }
  }
}

TEST(Planner, DividesARowThatNoDeviceHolds) {
  Machine machine = load_machine("dgx-h100");
  Search search{small_job("llama", 1), 8, 1, 1};  // tp is at most 2, and dp and pp are 1.
  search.settings.row_tokens = 1 << 20;
  machine.device.memory = 24 * kGiB;
  EXPECT_TRUE(test::refuses([&] { require_plans({search.settings, 2, 1, 1}, machine); },
                            {"The fewest devices"}));
  EXPECT_GE(require_plans(search, machine)[0].setup.layout.cp, 4);
}

TEST(Planner, SaysTheFewestDevicesThatFit) {
  Machine machine = load_machine("dgx-h100");
  machine.device.memory = 1.5 * kGiB;
  Search search{small_job("llama", 4), 1, 8, 1};
  int fewest = 2;
  for (Search more = search;
       more.devices = fewest, best_plans(more, machine.for_job(fewest)).empty();)
    ++fewest;
  EXPECT_GT(fewest, 2);
  EXPECT_TRUE(test::refuses([&] { require_plans(search, machine); },
                            {"would do are " + std::to_string(fewest)}));
}

}  // namespace
}  // namespace weft
