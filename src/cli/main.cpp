#include "cli/commands.h"
#include "deploy/device_access.h"

int main(int argc, char** argv) {
  weft::deploy::take_up_ipc_lock();
  return weft::cli::run_command_line(weft::cli::all_commands(), argc, argv);
}
