#pragma once

#include <deque>

#include "fabric/discovery/survey.h"
#include "fabric/net/lane.h"

namespace weft::fabric {

// A buffer, as it is registered on each lane.
struct Region {
  bool covers(const void* data, size_t bytes) const {
    const auto offset =
        reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(buffer.data);
    return offset <= buffer.bytes && bytes <= buffer.bytes - offset;
  }
  void* descriptor(int lane) const {
    return by_lane[lane] ? fi_mr_desc(by_lane[lane].get()) : nullptr;
  }

  Buffer buffer;
  std::array<Owned<fid_mr>, kMostLanes> by_lane;
};

// An open NIC: a domain for each lane, since providers lock a whole domain, and the cache of what
// is registered in them. Lane i is on rail i % rails.
class Device {
 public:
  Device(const Survey& survey, const Adapter& adapter);

  const Nic& nic() const { return nic_; }
  const std::deque<Domain>& domains() const { return domains_; }

  // Returns a cached region that covers `buffer`, or registers one through `lanes`. The cache holds
  // only weak references: after a region's last user, the memory may be freed and its address
  // reused.
  std::shared_ptr<const Region> region_for(const Buffer& buffer, std::deque<Lane>& lanes);

 private:
  Nic nic_;
  std::deque<Domain> domains_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<const Region>> cache_;
};

}  // namespace weft::fabric
