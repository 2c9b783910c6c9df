#pragma once

#include <array>
#include <csignal>

namespace weft {

// The signals that ask a program to end: Ctrl-C, a scheduler's notice, and a closed terminal.
constexpr std::array kStopSignals = {SIGINT, SIGTERM, SIGHUP};

// Installs `handler`, and returns the previous one. An ignored SIGHUP, as under nohup, stays
// ignored.
using SignalHandler = void (*)(int);
SignalHandler handle_signal(int number, SignalHandler handler);

// While one exists, those signals only ask for a stop, and a closed pipe doesn't end the process.
// It is for the owner of the process: a Session installs no handler, and asks its caller instead.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  ~StopSignals();

  static bool requested();

 private:
  std::array<SignalHandler, kStopSignals.size()> before_;
  SignalHandler on_closed_pipe_;
};

}  // namespace weft
