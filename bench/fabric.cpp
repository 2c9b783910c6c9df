// The network plugin beside bare libfabric, between two processes on loopback. They take turns, and
// each figure is the median of its turns.
//
//   FI_PROVIDER=tcp WEFT_NET_CONNECTIONS=1 build/bin/bench_fabric

#include <deque>

#include "core/median.h"
#include "core/units.h"
#include "driver.h"

namespace weft::fabric::driver {
namespace {

constexpr int kTurns = 9;
constexpr int kWindow = 8;  // Messages in flight, as NCCL keeps.
constexpr size_t kLargest = 16 * kMiB;

// The plugin, behind the same interface as Bare.
class Plugged {
 public:
  Plugged(const Side& side, std::vector<char>& buffer) : duplex_(session_.join(side)) {
    require(session_.net.memory.register_memory(duplex_.out, buffer.data(), buffer.size(),
                                                nccl::kHostMemory, &memory_));
  }
  ~Plugged() {
    session_.net.memory.deregister(duplex_.out, memory_);
    session_.net.finishing.close_send(duplex_.out);
    session_.net.finishing.close_receive(duplex_.in);
  }

  void send(void* data, size_t bytes) {
    pending_.push_back(session_.send(duplex_.out, data, bytes, memory_));
  }
  void receive(void* data, size_t room) {
    pending_.push_back(session_.receive(duplex_.in, data, room, memory_));
  }
  void wait_until_pending(size_t most) {
    while (pending_.size() > most) {
      int done = 0;
      require(session_.net.finishing.test(pending_.front(), &done, nullptr));
      if (done != 0) pending_.pop_front();
    }
  }

 private:
  Session session_;
  Duplex duplex_;
  void* memory_ = nullptr;
  std::deque<void*> pending_;
};

void pass(auto& way, bool sends, char* data, size_t bytes) {
  sends ? way.send(data, bytes) : way.receive(data, bytes);
}

// Microseconds one way: half a round trip.
double latency(auto& way, const Side& side, char* data, size_t bytes) {
  constexpr int kTrips = 2000;
  const Stopwatch watch;
  for (int leg = 0; leg < 2 * kTrips; ++leg) {
    pass(way, side.is_first == (leg % 2 == 0), data, bytes);
    way.wait_until_pending(0);
  }
  return watch.seconds() / (2 * kTrips) * 1e6;
}

// GB/s one way, until the receiver says that all has come.
double bandwidth(auto& way, const Side& side, char* data, size_t bytes) {
  const size_t count = 256 * kMiB / bytes;
  const Stopwatch watch;
  for (size_t i = 0; i < count; ++i) {
    pass(way, side.is_first, data + i % kWindow * bytes, bytes);
    way.wait_until_pending(kWindow - 1);
  }
  way.wait_until_pending(0);
  pass(way, !side.is_first, data, 1);
  way.wait_until_pending(0);
  return count * bytes / watch.seconds() / 1e9;
}

int compare(Side side) {
  std::vector<char> buffer(kWindow * kLargest, 1);
  Plugged plugged(side, buffer);
  Bare bare;
  bare.aim_at(side.swap(bare.address()));
  const auto row = [&](const char* unit, size_t bytes, const auto& measure) {
    std::vector<double> ours, theirs;
    for (int turn = 0; turn < kTurns; ++turn) {
      theirs.push_back(measure(bare, side, buffer.data(), bytes));
      ours.push_back(measure(plugged, side, buffer.data(), bytes));
    }
    const double own = median(ours), other = median(theirs);
    if (!side.is_first) return;
    fmt::print("{:>10} {:>5} {:>8.2f} {:>8.2f} {:>6.0f}%\n", bytes, unit, other, own,
               100 * own / other);
  };
  if (side.is_first) {
    const Nic nic = Survey().adapters()[0].nic;
    fmt::print("{} through {}, connections: {}\n", nic.name, nic.provider, nic.connections);
    fmt::print("{:>10} {:>5} {:>8} {:>8} {:>7}\n", "bytes", "", "bare", "plugin", "ratio");
  }
  for (const size_t bytes : {8, 4096})
    row("us", bytes, [](auto&&... all) { return latency(all...); });
  for (size_t bytes = kMiB; bytes <= kLargest; bytes *= 4) {
    row("GB/s", bytes, [](auto&&... all) { return bandwidth(all...); });
  }
  side.meet();
  return 0;
}

}  // namespace
}  // namespace weft::fabric::driver

int main() {
  using namespace weft::fabric::driver;
  return run_pair({}, compare) == std::array{0, 0} ? 0 : 1;
}
