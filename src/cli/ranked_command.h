#pragma once

#include "cli/command_line.h"

namespace weft {
class Rendezvous;
}  // namespace weft

namespace weft::cli {

// A command that may run as several ranks. It starts them, or finds that it is one of them. Its
// options must include the sections Device and Ranks of `config_`.
class RankedCommand : public Command {
 public:
  int run() final;

 protected:
  // `rendezvous` is null when there is only one rank.
  virtual void run_rank(Rendezvous* rendezvous) = 0;
  // Whether this is the rank that prints the result.
  static bool leads(const Rendezvous* rendezvous);

  JobConfig config_;
};

}  // namespace weft::cli
