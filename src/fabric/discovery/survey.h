#pragma once

#include "fabric/discovery/libfabric.h"

namespace weft::fabric {

// What libfabric offers on this machine, under the present environment variables.
class Survey {
 public:
  Survey();

  // Fails if there are none. Copies of a NIC depend on the calling thread's GPU.
  std::vector<Adapter> adapters() const;
  // The fi_info with which to open a domain on that offer.
  fi_info& info(int offer) const { return *infos_[offer]; }
  const Settings& settings() const { return settings_; }

 private:
  Settings settings_;
  Host host_;
  std::vector<Owned<fi_info>> infos_;
  std::vector<Offer> offers_;
};

}  // namespace weft::fabric
