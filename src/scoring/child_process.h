#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>

namespace weft {

// A shell command, with pipes to its standard input and output. No call blocks for longer than it
// is told to, and writing never raises SIGPIPE.
class ChildProcess {
 public:
  // It gets a process group of its own, so Ctrl-C doesn't reach it while weft still needs it.
  explicit ChildProcess(const std::string& command);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  // Ends its input, gives it a moment to exit, and kills whatever is left of its group.
  ~ChildProcess();

  // Waits until it has output, or if `to_write`, room for input.
  void wait(bool to_write, double seconds) const;
  // Returns how many of the bytes there was room for.
  size_t write(std::string_view bytes) const;
  // Appends some of its output, if it has any. Returns false once that has ended.
  bool read(std::string& bytes) const;
  void end_input() { input_.close(); }

  // Waits for it to exit. Its status is as a shell gives it: 128 + N after signal N.
  std::optional<int> exit_status(double seconds) const;

 private:
  class Descriptor {
   public:
    Descriptor() = default;
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor() { close(); }
    void close();

    int number = -1;
  };

  static void make_pipe(Descriptor& read_end, Descriptor& write_end);

  Descriptor input_, output_;
  Descriptor its_input_;  // While this stays open, the pipe always has a reader.
  Descriptor lifeline_;   // When this closes, however weft ends, the group is killed.
  pid_t pid_ = 0;
};

}  // namespace weft
