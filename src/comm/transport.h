#pragma once

// A transport is a module, such as libweft-mpi.so, loaded when a job has several ranks.

#include "comm/communicator.h"
#include "ops/backend.h"

namespace weft {

// How a transport reaches the job's other ranks before it is connected.
class Peers {
 public:
  virtual ~Peers() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual const std::vector<std::string>& hosts() const = 0;  // Each rank's.
  // The name of the network interface through which the other hosts reach this one.
  virtual std::string interface() const = 0;
  // An all-gather of one short line from each rank.
  virtual std::vector<std::string> gather(const std::string& line) = 0;
  // Ends the job, from any thread.
  virtual void report_failure(int status, const std::string& message) = 0;
};

struct TransportModule {
  std::unique_ptr<Communicator> (*connect)(Peers& peers, Backend& backend);
  // Called after a successful job. After a failure, the process ends without it.
  void (*finish)();
  // Returns rank 0's text on every rank. Null unless the transport finds the ranks by itself.
  std::string (*broadcast)(std::string text);
};

// `name` is "mpi", "oneccl" or "nccl". Refuses a module that is missing, and says what to install.
const TransportModule& load_transport(std::string_view name);

}  // namespace weft

extern "C" __attribute__((visibility("default"))) const weft::TransportModule*
weft_transport_module();
