#pragma once

// Each test runs in two fresh processes, since the plugin reads its variables once.

#include <gtest/gtest.h>

#include "core/units.h"
#include "driver.h"
#include "stand_in/stand_in.h"

namespace weft::fabric::driver {

using namespace std::chrono_literals;
using nccl::Result;

struct Setting {
  const char* name;
  Variables variables;
};
inline void PrintTo(const Setting& setting, std::ostream* to) { *to << setting.name; }

inline const std::string kStandIn = in_build("tests/libstand-in.so");
inline const Setting kStockTcp = {"tcp", {{"FI_PROVIDER", "tcp"}, {"WEFT_NET_CONNECTIONS", "1"}}};
// Elsewhere, most of a test's time would go to clearing libfabric's buffers.
constexpr std::pair kSmallBuffers = {"FI_OFI_RXM_BUFFER_SIZE", "1024"};
inline const Setting kTcp = {
    "tcp", {{"FI_PROVIDER", "tcp"}, {"WEFT_NET_CONNECTIONS", "1"}, kSmallBuffers}};
inline const Setting kStriped = {
    "striped", {{"FI_PROVIDER", "tcp"}, {"WEFT_NET_CONNECTIONS", "3"}, kSmallBuffers}};
inline const Setting kShm = {"shm", {{"FI_PROVIDER", "shm"}}};
inline const Setting kRails = {"rails",
                               {{"FI_PROVIDER", "tcp"},
                                {"WEFT_LIBFABRIC", kStandIn},
                                {"WEFT_NET_INTERFACES", "fake"},
                                {"WEFT_NET_RAILS", "2"},
                                kSmallBuffers}};
constexpr auto kShortTimeout = 2000ms;

// The same, with that timeout.
Setting impatient(Setting setting);

class Net : public testing::TestWithParam<Setting> {};  // kStockTcp, kStriped, kShm and kRails.
class RealNet : public Net {};                          // kTcp and kShm.

void on_both_sides(const Setting& setting, const std::function<void(Side)>& work,
                   int second_status = 0);
// Kills the second process, and returns in the first once it is dead.
void kill_second(const Side& side);

bool has_warned(std::string_view part);
inline StandIn& stand_in() { return symbol_in<StandIn>(kStandIn, "stand_in"); }

// Tests a request until it has finished or failed.
Result outcome(const nccl::FinishingCalls& calls, void* request, int* bytes = nullptr);
// The bytes that it moved.
int wait(const Session& session, void* request);

// Zeros, registered with a connection. Pages that are never written cost nothing.
struct Block {
  Block(const Session& session, void* with, size_t size, int kind = nccl::kHostMemory);
  Block(const Block&) = delete;
  ~Block();

  const nccl::MemoryCalls& calls;
  void* connection;
  size_t bytes;
  char* data;
  void* memory = nullptr;
};

// The same in both processes, and never 0. Message i is a run of it from the i-th byte.
std::string_view pattern(size_t message, size_t bytes);

// Both sides send all of `sizes` at once, into receives that are `spare` bytes larger and are
// posted after `delay`.
void exchange(const Session& session, const Duplex& duplex, const std::vector<size_t>& sizes,
              size_t spare, std::chrono::milliseconds delay = 0ms);

}  // namespace weft::fabric::driver
