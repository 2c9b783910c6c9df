#include "cli/commands.h"

int main(int argc, char** argv) {
  using namespace weft::cli;
  std::vector<CommandEntry> commands;
  return run_command_line(std::move(commands), argc, argv);
}
