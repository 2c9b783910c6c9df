#pragma once

#include <utility>

#include "comm/communicator.h"
#include "ops/backend.h"

namespace weft {

// Replaces a message's tensors with copies on the host, for a device whose memory a transport can't
// reach.
struct Staging {
  Backend& backend;
  std::vector<std::pair<Tensor, Tensor>> results;  // On the host, and on the device.

  void stage(Tensor& tensor, bool is_read, bool is_written) {
    if (tensor.size() == 0) return;
    const Tensor host = Tensor::on_host(tensor.dtype, tensor.rows, tensor.cols);
    if (is_read) backend.download(tensor, host);
    if (is_written) results.emplace_back(host, tensor);
    tensor = host;
  }
  void operator()(comm::AllReduce& m) { stage(m.values, true, true); }
  void operator()(comm::AllGather& m) {
    stage(m.part, true, false);
    stage(m.whole, false, true);
  }
  void operator()(comm::ReduceScatter& m) {
    stage(m.whole, true, false);
    stage(m.part, false, true);
  }
  void operator()(comm::Exchange& m) {
    for (auto& send : m.sends) stage(send.values, true, false);
    for (auto& receive : m.receives) stage(receive.values, false, true);
  }
  // Once the message has arrived.
  void deliver() {
    for (const auto& [host, device] : std::exchange(results, {})) backend.upload(host, device);
  }
};

}  // namespace weft
