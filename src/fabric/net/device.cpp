#include "fabric/net/device.h"

namespace weft::fabric {

Device::Device(const Survey& survey, const Adapter& adapter) : nic_(adapter.nic) {
  for (int connection = 0; connection < nic_.connections; ++connection) {
    for (const int offer : adapter.offers) domains_.emplace_back(survey.info(offer));
  }
}

std::shared_ptr<const Region> Device::region_for(const Buffer& buffer, std::deque<Lane>& lanes) {
  const auto require = [&](bool is_asked, const Capability& capability, std::string_view what) {
    if (!is_asked || capability.on()) return;
    refuse("{} can't register {}: {}.", nic_.name, what, capability.why_off);
  };
  require(buffer.on_gpu, nic_.gpu_memory, "GPU memory");
  require(buffer.dma_buf >= 0, nic_.dma_buf, "a DMA-BUF");

  const std::lock_guard lock(mutex_);
  std::erase_if(cache_, [](const auto& entry) { return entry.expired(); });
  for (const auto& entry : cache_) {
    std::shared_ptr<const Region> region = entry.lock();
    if (region && region->buffer.on_gpu == buffer.on_gpu &&
        region->covers(buffer.data, buffer.bytes)) {
      return region;
    }
  }
  auto region = std::make_shared<Region>(Region{buffer});
  for (size_t i = 0; i < lanes.size(); ++i) region->by_lane[i] = lanes[i].register_buffer(buffer);
  if (region->by_lane[0]) cache_.push_back(region);
  return region;
}

}  // namespace weft::fabric
