#pragma once

#include <csignal>

namespace weft {

// oneDNN's fp32 kernels point the stack register into the heap (its issue 4845), where a signal
// handler's frame would overwrite other allocations. So no thread takes a signal inside a matmul.

// Blocks all signals except faults, on this thread and on those that it starts. Returns the
// previous mask.
sigset_t block_signals();

// Signals that arrive for this thread while one exists are delivered at its end.
class SignalsHeld {
 public:
  SignalsHeld() : before_(block_signals()) {}
  SignalsHeld(const SignalsHeld&) = delete;
  ~SignalsHeld();

 private:
  sigset_t before_;
};

}  // namespace weft
