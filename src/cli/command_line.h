#pragma once

// Commands, and the parser that fills in their tables of options. CLI11 is slow to compile, so it
// stays behind this header.

#include <memory>
#include <string>
#include <vector>

#include "session/job_options.h"

namespace weft::cli {

class Command : public GeneralOptions {
 public:
  virtual ~Command() = default;
  virtual void declare(Options& options) = 0;
  // Returns the exit status.
  virtual int run() = 0;
  // A command that wraps another returns where to put the words after `--`, as they were typed.
  virtual std::vector<std::string>* passed_on() { return nullptr; }

 protected:
  // Prints `result` under --json, and otherwise `text` and a newline.
  void print(const Json& result, std::string_view text) const;
  // The same, for text whose control characters are meant, such as a script's.
  void print_verbatim(const Json& result, std::string_view text) const;
};

struct CommandEntry {
  std::string name;  // "train", or "bench train" after an entry for the group "bench".
  std::string summary;
  std::unique_ptr<Command> command;  // Null for a group.
};

// Parses, runs the chosen command, and turns a failure into one line and an exit status.
int run_command_line(std::vector<CommandEntry> commands, int argc, char** argv);

// Sets `options` from the words of the command `name`, which begin with that. Returns the words,
// with the contents of a --config file in that option's place.
std::vector<std::string> parse_command(const std::string& name,
                                       const std::vector<std::string>& words, Options& options);

int exit_status_of(const std::exception& error);
std::string message_of(const std::exception& error);

// Writes to standard output at once, and fails if it can't.
void write_output(std::string_view text);

}  // namespace weft::cli
