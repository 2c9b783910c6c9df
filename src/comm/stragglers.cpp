#include "comm/stragglers.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/units.h"

namespace weft {
namespace {

constexpr double kSlowShare = 0.6;

// The fastest of several tries, since noise only slows things down.
template <class Work>
double least_seconds(Backend& backend, const Work& work) {
  double least = HUGE_VAL;
  for (int i = 0; i < 6; ++i) {
    const Stopwatch watch;
    work();
    backend.finish();
    least = std::min(least, watch.seconds());
  }
  return least;
}

double matmul_flops(Backend& backend) {
  const int64_t side = backend.info().uses_host_memory ? 512 : 4096;
  const DType dtype = backend.info().fastest;
  const Tensor in = backend.zeros(dtype, side, side), out = backend.zeros(dtype, side, side);
  return 2.0 * side * side * side /
         least_seconds(backend, [&] { backend.run(ops::Matmul{.a = in, .b = in, .out = out}); });
}

// The upper quartile, since one slow host of a few spoils half of the links.
double usual_of(std::vector<double> rates) {
  std::ranges::sort(rates);
  return rates[rates.size() * 3 / 4];
}

void add_slow_links(const ClusterSpeeds& speeds, bool between_hosts,
                    std::vector<std::string>& found) {
  std::vector<ClusterSpeeds::Pair> links;
  std::vector<double> rates;
  for (const auto& pair : speeds.pairs) {
    if ((speeds.hosts[pair.first] != speeds.hosts[pair.second]) != between_hosts) continue;
    links.push_back(pair);
    rates.push_back(pair.bytes_per_s);
  }
  if (links.empty()) return;
  const double usual = usual_of(rates);
  const auto is_slow = [&](const auto& link) { return link.bytes_per_s < kSlowShare * usual; };
  const auto name_of = [&](int rank) {
    return fmt::format("rank {} on {}", rank, speeds.hosts[rank]);
  };
  // Blames each end whose links are all slow, if it has several, and drops those links.
  const auto blame = [&](const std::function<std::string(int)>& end_of) {
    std::map<std::string, std::vector<double>> own;
    for (const auto& link : links) {
      for (const int rank : {link.first, link.second})
        own[end_of(rank)].push_back(link.bytes_per_s);
    }
    for (const auto& [end, all] : own) {
      if (all.size() < 2 || std::ranges::max(all) >= kSlowShare * usual) continue;
      found.push_back(
          fmt::format("{} is slow on all its links {}: {:.3g} GB/s at best, and others {:.3g}.",
                      end, between_hosts ? "to other hosts" : "within its host",
                      std::ranges::max(all) / 1e9, usual / 1e9));
      std::erase_if(links, [&, blamed = end](const auto& link) {
        return end_of(link.first) == blamed || end_of(link.second) == blamed;
      });
    }
  };
  blame([&](int rank) { return speeds.hosts[rank]; });
  blame(name_of);
  for (const auto& link : links) {
    if (!is_slow(link)) continue;
    found.push_back(fmt::format("The link from {} to {} is slow: {:.3g} GB/s, and others {:.3g}.",
                                name_of(link.first), name_of(link.second), link.bytes_per_s / 1e9,
                                usual / 1e9));
  }
}

}  // namespace

ClusterSpeeds measure_speeds(Communicator& world, Backend& backend, std::vector<std::string> hosts,
                             int64_t bytes) {
  const int rank = world.rank(), size = world.size();
  ClusterSpeeds speeds{std::move(hosts), std::vector<double>(size)};
  speeds.flops[rank] = matmul_flops(backend);
  world.sum_on_host(speeds.flops);

  const int64_t count = ceil_div(bytes, 4);
  const Tensor sent = backend.zeros(DType::kF32, 1, count),
               received = backend.zeros(DType::kF32, 1, count);
  for (int distance = 1; distance < size; distance *= 2) {
    // Pairs never share a rank, so a slow one holds up only its partner.
    for (const int turn : {0, 1}) {
      const bool is_first = rank / distance % 2 == turn;
      const int peer = is_first ? rank + distance : rank - distance;
      std::vector<double> rates(size);
      if (peer >= 0 && peer < size) {
        const double seconds = least_seconds(
            backend, [&] { world.run(comm::Exchange{{{peer, sent}}, {{peer, received}}}); });
        // One side may find the other's data waiting, so the slower of the two counts.
        rates[rank] = static_cast<double>(sent.bytes()) / seconds;
      }
      world.sum_on_host(rates);
      for (int first = 0; first + distance < size; ++first) {
        if (first / distance % 2 == turn)
          speeds.pairs.push_back(
              {first, first + distance, std::min(rates[first], rates[first + distance])});
      }
    }
  }
  return speeds;
}

std::vector<std::string> find_stragglers(const ClusterSpeeds& speeds) {
  std::vector<std::string> found;
  const double usual = usual_of(speeds.flops);
  for (size_t rank = 0; rank < speeds.flops.size(); ++rank) {
    if (speeds.flops[rank] >= kSlowShare * usual) continue;
    found.push_back(fmt::format("rank {} on {} computes slowly: {:.3g} TFLOP/s, and others {:.3g}.",
                                rank, speeds.hosts[rank], speeds.flops[rank] / 1e12, usual / 1e12));
  }
  for (const bool between_hosts : {false, true}) add_slow_links(speeds, between_hosts, found);
  return found;
}

}  // namespace weft
