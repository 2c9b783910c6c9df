#include "cli/commands.h"

int main(int argc, char** argv) {
  using namespace weft::cli;
  std::vector<CommandEntry> commands;
  commands.push_back({"tokenize", "Turn text into token ids", tokenize_command()});
  commands.push_back({"data", "Show data as training would see it", data_command()});
  return run_command_line(std::move(commands), argc, argv);
}
