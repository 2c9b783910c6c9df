#include "scoring/child_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <thread>
#include <utility>

#include "core/error.h"
#include "core/units.h"

namespace weft {

void ChildProcess::Descriptor::close() {
  if (number >= 0) ::close(std::exchange(number, -1));
}

void ChildProcess::make_pipe(Descriptor& read_end, Descriptor& write_end) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) fail("cannot make a pipe: {}.", std::strerror(errno));
  read_end.number = ends[0];
  write_end.number = ends[1];
}

ChildProcess::ChildProcess(const std::string& command) {
  Descriptor its_output, its_lifeline;
  make_pipe(its_input_, input_);
  make_pipe(output_, its_output);
  make_pipe(its_lifeline, lifeline_);
  for (const int own : {input_.number, output_.number}) fcntl(own, F_SETFL, O_NONBLOCK);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, its_input_.number, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, its_output.number, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, its_lifeline.number, 3);
  // It must not inherit the signals that weft blocks or ignores.
  sigset_t none, all;
  sigemptyset(&none);
  sigfillset(&all);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  // A watcher in the group waits for the end of the lifeline. It is no child of the command.
  constexpr char kWatched[] =
      R"(( (read -r _; kill -KILL 0) <&3 >&- 2>&- & ); exec /bin/sh -c "$1" 3<&-)";
  const char* const words[] = {"sh", "-c", kWatched, "sh", command.c_str(), nullptr};
  const int error =
      posix_spawn(&pid_, "/bin/sh", &files, &attributes, const_cast<char* const*>(words), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) fail("cannot start /bin/sh: {}.", std::strerror(error));
}

ChildProcess::~ChildProcess() {
  end_input();
  exit_status(1);
  kill(-pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void ChildProcess::wait(bool to_write, double seconds) const {
  pollfd pipes[] = {{output_.number, POLLIN, 0}, {to_write ? input_.number : -1, POLLOUT, 0}};
  poll(pipes, 2, static_cast<int>(1000 * seconds));
}

size_t ChildProcess::write(std::string_view bytes) const {
  return std::max<ssize_t>(::write(input_.number, bytes.data(), bytes.size()), 0);
}

bool ChildProcess::read(std::string& bytes) const {
  char piece[64 * kKiB];
  const ssize_t count = ::read(output_.number, piece, sizeof(piece));
  if (count > 0) bytes.append(piece, count);
  return count != 0;
}

// The process is left unreaped, so that its id still names its group.
std::optional<int> ChildProcess::exit_status(double seconds) const {
  for (const Stopwatch watch;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    siginfo_t ending{};
    waitid(P_PID, pid_, &ending, WEXITED | WNOHANG | WNOWAIT);
    if (ending.si_pid != 0) return ending.si_status + (ending.si_code == CLD_EXITED ? 0 : 128);
    if (watch.seconds() >= seconds) return {};
  }
}

}  // namespace weft
