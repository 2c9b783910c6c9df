#include "net/harness.h"

#include <sys/mman.h>

#include <cstring>
#include <random>

// libfabric 1.17 loses a few hundred bytes when an endpoint closes while a peer is connecting to
// it.
extern "C" const char* __lsan_default_suppressions() { return "leak:libfabric.so"; }

namespace weft::fabric::driver {

namespace {

// tests/python/systems_verbs.py sets the variable, on a machine that has an RDMA device.
std::vector<Setting> with_verbs(std::vector<Setting> settings) {
  if (std::getenv("WEFT_TEST_VERBS") != nullptr)
    settings.push_back({"verbs", {{"FI_PROVIDER", "verbs"}, {"WEFT_NET_INTERFACES", "rxe0"}}});
  return settings;
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(, Net, testing::ValuesIn(with_verbs({kStockTcp, kStriped, kShm, kRails})),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, RealNet, testing::ValuesIn(with_verbs({kTcp, kShm})),
                         testing::PrintToStringParamName());

Setting impatient(Setting setting) {
  setting.variables.emplace_back("WEFT_NET_TIMEOUT", fmt::format("{}", kShortTimeout / 1s));
  return setting;
}

void on_both_sides(const Setting& setting, const std::function<void(Side)>& work,
                   int second_status) {
  const auto statuses = run_pair(setting.variables, [&](Side side) {
    work(side);
    return testing::Test::HasFailure() ? 1 : 0;
  });
  EXPECT_EQ(statuses, (std::array{0, second_status}));
}

void kill_second(const Side& side) {
  side.meet();
  if (!side.is_first) raise(SIGKILL);
  EXPECT_THROW(side.meet(), Error);
}

bool has_warned(std::string_view part) { return Warnings::all().find(part) != std::string::npos; }

Result outcome(const nccl::FinishingCalls& calls, void* request, int* bytes) {
  if (request == nullptr) fail("a request was not taken");
  for (int done = 0;; std::this_thread::sleep_for(200us)) {
    const Result result = calls.test(request, &done, bytes);
    if (result != Result::kSuccess || done != 0) return result;
  }
}

int wait(const Session& session, void* request) {
  int bytes = -1;
  require(outcome(session.net.finishing, request, &bytes));
  return bytes;
}

Block::Block(const Session& session, void* with, size_t size, int kind)
    : calls(session.net.memory), connection(with), bytes(size) {
  data = static_cast<char*>(
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  require(calls.register_memory(connection, data, bytes, kind, &memory));
}

Block::~Block() {
  EXPECT_EQ(calls.deregister(connection, memory), Result::kSuccess);
  munmap(data, bytes);
}

std::string_view pattern(size_t message, size_t bytes) {
  static const std::string kBytes = [] {
    std::mt19937_64 random(1);
    std::string made(4 * kMiB, 0);
    for (size_t i = 0; i < made.size(); i += 8) {
      const uint64_t word = random() | 0x0101010101010101;
      std::memcpy(&made[i], &word, 8);
    }
    return made;
  }();
  return std::string_view(kBytes).substr(message, bytes);
}

void exchange(const Session& session, const Duplex& duplex, const std::vector<size_t>& sizes,
              size_t spare, std::chrono::milliseconds delay) {
  const size_t largest = std::ranges::max(sizes);
  const size_t slot = largest + spare + 1;
  const Block out(session, duplex.out, largest + sizes.size());
  const Block in(session, duplex.in, slot * sizes.size());
  pattern(0, out.bytes).copy(out.data, out.bytes);
  std::vector<void*> sends, receives;
  for (size_t i = 0; i < sizes.size(); ++i) {
    sends.push_back(session.send(duplex.out, out.data + i, sizes[i], out.memory));
  }
  std::this_thread::sleep_for(delay);
  for (size_t i = 0; i < sizes.size(); ++i) {
    receives.push_back(session.receive(duplex.in, in.data + i * slot, sizes[i] + spare, in.memory));
  }
  if (sizes.size() == nccl::kRequestsInFlight) {
    EXPECT_EQ(session.send(duplex.out, out.data, 1, out.memory), nullptr);
    EXPECT_EQ(session.receive(duplex.in, in.data, 1, in.memory), nullptr);
  }
  for (size_t i = sizes.size(); i-- > 0;) {
    EXPECT_EQ(wait(session, receives[i]), sizes[i]);
    EXPECT_TRUE(std::string_view(in.data + i * slot, sizes[i]) == pattern(i, sizes[i])) << sizes[i];
    EXPECT_EQ(in.data[i * slot + sizes[i]], 0);
  }
  for (size_t i = 0; i < sizes.size(); ++i) EXPECT_EQ(wait(session, sends[i]), sizes[i]);
}

}  // namespace weft::fabric::driver
