#include "cluster/collectives.h"
#include "cluster/tuner/interface.h"
#include "core/units.h"
#include "driver.h"
#include "support/testing.h"

namespace weft::nccl {
namespace {

using fabric::driver::require;
using fabric::driver::Warnings;

constexpr int kRows = 7, kColumns = 3, kNvls = 4;
using Table = std::array<float, size_t{kRows} * kColumns>;

template <class Plugin>
const Plugin& tuner_plugin(const char* symbol) {
  return fabric::driver::symbol_in<const Plugin>(
      fabric::driver::in_build("lib/weft/libnccl-tuner-weft.so"), symbol);
}

// Rings and trees are allowed, and NCCL likes a tree with LL best.
Table usual_table() {
  Table table;
  table.fill(kRuledOut);
  for (int i = 0; i < 2 * kColumns; ++i) table[i] = 100 + i;
  return table;
}

Table tuned(const std::string& machine, int ranks, int nodes, size_t bytes,
            Table table = usual_table(), Collective collective = Collective::kAllReduce) {
  setenv("WEFT_MACHINE", machine.c_str(), 1);
  const auto& tuner = tuner_plugin<TunerV5>("ncclTunerPlugin_v5");
  void* context = nullptr;
  int channels = 0;
  require(tuner.init(&context, 1, ranks, nodes, Warnings::log, nullptr, nullptr));
  require(tuner.choose(context, collective, bytes, 1, reinterpret_cast<float**>(table.data()),
                       kRows, kColumns, 0, &channels));
  require(tuner.finalize(context));
  return table;
}

// As NCCL reads the table: the algorithm and the protocol.
std::pair<int, int> taken(const Table& table) {
  const int least = std::ranges::min_element(table, {}, [](float x) { return x < 0 ? 1e30F : x; }) -
                    table.begin();
  return {least / kColumns, least % kColumns};
}

TEST(Tuner, ItsChoiceCostsWhatTheSimulatorCharges) {
  const Machine machine = load_machine("dgx-h100");
  for (const auto& [ranks, nodes, stride] : {std::tuple{8, 1, 1}, {512, 64, 1}, {32, 16, 4}}) {
    const Machine job = machine.for_job(ranks * stride);
    for (const auto& [collective, pattern] :
         {std::pair{Collective::kAllReduce, Pattern::kAllReduce},
          {Collective::kAllGather, Pattern::kAllGather},
          {Collective::kReduceScatter, Pattern::kReduceScatter}}) {
      for (size_t bytes = 8; bytes <= 8 * kGiB; bytes *= 8) {
        const auto [algorithm, protocol] =
            taken(tuned("dgx-h100", ranks, nodes, bytes, usual_table(), collective));
        const Traffic traffic = {pattern, {ranks, stride}, static_cast<double>(bytes)};
        EXPECT_EQ(
            collective_cost(job, traffic, algorithm == kTree ? Algorithm::kTree : Algorithm::kRing,
                            static_cast<Protocol>(protocol))
                .value()
                .seconds,
            collective_cost(job, traffic).seconds);
      }
    }
  }
  EXPECT_EQ(taken(tuned("dgx-h100", 512, 64, 8)), std::pair(kTree, kLl));
  EXPECT_EQ(taken(tuned("dgx-h100", 512, 64, 64 * kGiB)), std::pair(kRing, kSimple));
}

TEST(Tuner, WithoutDataNcclsChoiceStands) {
  EXPECT_EQ(tuned("", 16, 2, kGiB), usual_table());
  EXPECT_EQ(tuned("dgx-h100", 16, 2, kGiB, usual_table(), Collective::kBroadcast), usual_table());
  for (const auto& [ranks, nodes] : {std::pair{1, 1}, {9, 2}, {6, 2}, {72, 1}}) {
    EXPECT_EQ(tuned("dgx-h100", ranks, nodes, kGiB), usual_table()) << ranks;
  }
  Table with_nvls = usual_table();
  with_nvls[kNvls * kColumns + kSimple] = 50;
  EXPECT_EQ(tuned("dgx-h100", 8, 1, kGiB, with_nvls), with_nvls);
  Table without_rings = usual_table();
  std::fill_n(&without_rings[size_t{kRing} * kColumns], kColumns, kRuledOut);
  EXPECT_EQ(taken(tuned("dgx-h100", 16, 2, kGiB, without_rings)), std::pair(kTree, kSimple));
}

TEST(Tuner, AnUnsafeProtocolIsNeverTaken) {
  const test::TempFolder folder;
  for (const char* line : {"protocols = simple", "provider = tcp;ofi_rxm"}) {
    const std::string file =
        folder.write("slow.ini", fmt::format("version = 1\nbase = dgx-h100\n[nic]\n{}\n", line));
    EXPECT_EQ(taken(tuned(file, 16, 2, 8)).second, kSimple);
    EXPECT_EQ(taken(tuned(file, 9, 2, 8)).second, kSimple);
    EXPECT_EQ(taken(tuned(file, 16, 2, 8, usual_table(), Collective::kBroadcast)).second, kSimple);
    EXPECT_EQ(taken(tuned(file, 8, 1, 8)).second, kLl);  // Within a node, no NIC is used.
  }
}

TEST(Tuner, OlderVersionsChooseAlikeAndABadMachineIsAnError) {
  const Table expected = tuned("aws-p5", 16, 2, kMiB);
  const auto& v3 = tuner_plugin<TunerV3>("ncclTunerPlugin_v3");
  const auto& v4 = tuner_plugin<TunerV4>("ncclTunerPlugin_v4");
  const auto run = [&](const auto& tuner, auto... is_registered) {
    Table table = usual_table();
    void* context = nullptr;
    require(tuner.init(16, 2, Warnings::log, &context));
    require(tuner.choose(context, Collective::kAllReduce, kMiB, 1,
                         reinterpret_cast<float**>(table.data()), kRows, kColumns, is_registered...,
                         nullptr));
    require(tuner.finalize(context));
    return table;
  };
  EXPECT_NE(expected, usual_table());
  EXPECT_EQ(run(v3), expected);
  EXPECT_EQ(run(v4, 0), expected);
  EXPECT_TRUE(test::refuses<Error>([] { tuned("dgx-z9", 16, 2, 8); },
                                   {"result 4", "WEFT_MACHINE: there is no file or preset"}));
}

}  // namespace
}  // namespace weft::nccl
