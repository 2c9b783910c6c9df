#pragma once

#include "session/model_setup.h"
#include "comm/protocol.h"

namespace weft::cli {

// A command that may run as several ranks. It starts them, or finds that it is one of them.
class RankedCommand : public Command {
 public:
  int run() final;

 protected:
  // Also declares `device_`.
  void declare_ranks(Options& options);
  // `rendezvous` is null when there is only one rank.
  virtual void run_rank(Rendezvous* rendezvous) = 0;
  std::optional<int64_t> ranks() const { return ranks_; }

  DeviceOptions device_;

 private:
  std::optional<int64_t> ranks_;
  Deadlines deadlines_;
};

}  // namespace weft::cli
