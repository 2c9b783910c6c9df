#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "comm/launch.h"
#include "comm/protocol.h"
#include "comm/transport.h"

namespace weft {

// This process's membership of a job of several ranks. A thread of its own exchanges heartbeats
// with the coordinator, and has the process ended when the job ends, whatever the other threads are
// doing. So a rendezvous is never destroyed: its owner calls leave().
class Rendezvous : public Peers {
 public:
  // Must end the process. It is called on a background thread, while others may be stuck in a
  // collective with a rank that is gone. `says_why` is true on one rank for each log.
  using EndProcess = void (*)(const Verdict& verdict, bool says_why);

  // Returns once every rank has arrived.
  Rendezvous(Launch launch, Deadlines deadlines, EndProcess end_process);

  int rank() const override { return launch_.index; }
  int size() const override { return launch_.count; }
  const std::vector<std::string>& hosts() const override { return hosts_; }
  std::string interface() const override;
  int local_rank() const { return local_rank_; }
  // The ranks, this one included, that may run on the very same cores.
  int ranks_on_own_cores() const { return ranks_on_own_cores_; }

  // The group of all ranks: on NCCL for a CUDA device, and otherwise on MPI, or on oneCCL if no MPI
  // started the ranks.
  std::unique_ptr<Communicator> connect(Backend& backend);

  std::vector<std::string> gather(const std::string& line) override;
  void report_failure(int status, const std::string& message) override;
  // Waits for the other ranks, until the process is ended with the job's verdict.
  [[noreturn]] void leave(const Verdict& own);

 private:
  const TransportModule& load(std::string_view transport);
  void start_coordinator();
  void learn_endpoint_through_mpi();
  void dial();
  void send(std::string_view line);
  [[noreturn]] void watch();
  void obey(std::string_view line);

  Launch launch_;
  Deadlines deadlines_;
  EndProcess end_process_;
  int local_rank_ = 0, ranks_on_own_cores_ = 1;
  std::vector<std::string> hosts_;
  std::vector<const TransportModule*> transports_;
  Socket socket_;
  std::atomic<bool> speaks_;  // Whether this rank repeats the coordinator's verdict.

  std::mutex mutex_;  // Guards sending, and what follows.
  std::condition_variable taken_changed_;
  std::vector<std::string> taken_;
};

}  // namespace weft
