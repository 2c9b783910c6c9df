#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "comm/launch.h"
#include "comm/protocol.h"
#include "comm/transport.h"

namespace weft {

// This process's membership of a job of several ranks. A thread of its own exchanges heartbeats
// with the coordinator, and ends the process when the job ends, whatever the others are doing. So a
// rendezvous is never destroyed: its owner calls leave().
class Rendezvous : public Peers {
 public:
  // Returns once every rank has arrived.
  Rendezvous(Launch launch, Deadlines deadlines);

  int rank() const override { return launch_.index; }
  int size() const override { return launch_.count; }
  int local_rank() const { return local_rank_; }
  // The ranks, this one included, that may run on the very same cores.
  int ranks_on_own_cores() const { return ranks_on_own_cores_; }

  // The group of all ranks: on NCCL for a CUDA device, and otherwise on MPI.
  std::unique_ptr<Communicator> connect(Backend& backend);

  std::vector<std::string> gather(const std::string& line) override;
  void report_failure(int status, const std::string& message) override;
  // Waits for the other ranks, and exits with the job's status.
  [[noreturn]] void leave(const Verdict& own);

 private:
  const TransportModule& load(std::string_view transport);
  void start_coordinator();
  void learn_endpoint_through_mpi();
  void dial();
  void send(std::string_view line);
  [[noreturn]] void watch();
  void obey(std::string_view line);
  [[noreturn]] static void exit(const Verdict& verdict, bool says_why);

  Launch launch_;
  Deadlines deadlines_;
  int local_rank_ = 0, ranks_on_own_cores_ = 1;
  std::vector<const TransportModule*> transports_;
  Socket socket_;
  std::atomic<bool> speaks_;  // Whether this rank repeats the coordinator's verdict.

  std::mutex mutex_;  // Guards sending, and what follows.
  std::condition_variable taken_changed_;
  std::vector<std::string> taken_;
};

}  // namespace weft
