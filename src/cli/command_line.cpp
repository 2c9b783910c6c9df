#include "cli/command_line.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <map>

#include "cli/config_file.h"
#include "core/error.h"
#include "core/log.h"
#include "core/parallel.h"

namespace weft::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadInput = 2;

struct Leaf {
  CLI::App* app;
  Command* command;
};

// The arguments, then those of the --config file that they don't already give.
std::vector<std::string> with_config_file(std::vector<std::string> arguments, CLI::App& program) {
  std::string path;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].starts_with("--config=")) path = arguments[i].substr(9);
    if (arguments[i] == "--config" && i + 1 < arguments.size()) path = arguments[i + 1];
  }
  if (path.empty()) return arguments;

  const CLI::App* app = &program;
  for (const std::string& word : arguments) {
    const auto found = app->get_subcommands([&](const auto* sub) { return sub->check_name(word); });
    if (found.empty()) break;
    app = found.front();
  }
  const std::vector<std::string> typed = arguments;
  for (const Setting& setting : read_config_file(path)) {
    const std::string name = "--" + setting.name;
    if (name == "--config" || app->get_option_no_throw(name) == nullptr) {
      refuse("{} line {}: `{}` has no option {}. Its --help lists them.", path, setting.line,
             app->get_name(), name);
    }
    const auto gives_it = [&](auto& word) { return word == name || word.starts_with(name + "="); };
    if (std::ranges::any_of(typed, gives_it)) continue;
    for (const std::string& value : setting.values) {
      arguments.push_back(value.empty() ? name : fmt::format("{}={}", name, value));
      if (value.empty()) arguments.emplace_back();
    }
  }
  return arguments;
}

int parse_and_run(std::vector<CommandEntry>& commands, int argc, char** argv) {
  CLI::App program("Trains and runs language models.", "weft");
  program.set_version_flag("--version", "weft " WEFT_VERSION);
  program.option_defaults()->always_capture_default();
  program.require_subcommand(0, 1);

  std::string config_path;
  std::vector<Leaf> leaves;
  for (const auto& [name, summary, command] : commands) {
    const size_t space = name.find(' ');
    CLI::App* parent =
        space == std::string::npos ? &program : program.get_subcommand(name.substr(0, space));
    CLI::App* app = parent->add_subcommand(name.substr(space + 1), summary);
    if (!command) continue;
    Options options(*app);
    command->declare(options);
    options.section("General");
    options.flag("--json", command->json, "Print the result as one JSON object");
    options.add("--threads", command->threads, "Host threads of each rank (default: all cores)")
        .within(1, 4096);
    options.add("--config", config_path, "Read further options from this YAML or JSON file");
    leaves.push_back({app, command.get()});
  }

  std::vector<std::string> arguments = with_config_file({argv + 1, argv + argc}, program);
  std::ranges::reverse(arguments);  // The order in which CLI11 takes them.
  try {
    program.parse(arguments);
  } catch (const CLI::Success& request) {
    return program.exit(request);
  } catch (const CLI::ParseError& error) {
    refuse("{}. --help lists the commands and options.", error.what());
  }
  for (const Leaf& leaf : leaves) {
    if (!leaf.app->parsed()) continue;
    if (leaf.command->threads) set_thread_count(static_cast<int>(*leaf.command->threads));
    return leaf.command->run();
  }
  log_line(program.help());
  return kBadInput;
}

}  // namespace

Option& Option::required() {
  option_->required();
  return *this;
}

Option& Option::within(double least, double most) {
  option_->check([=](const std::string& text) {
    double value = 0;
    const bool good = CLI::detail::lexical_cast(text, value) && value >= least && value <= most;
    return good ? "" : fmt::format("{} is not a number from {} to {}", text, least, most);
  });
  return *this;
}

Option& Option::comma_separated() {
  option_->delimiter(',');
  return *this;
}

template <class T>
Option Options::add(const std::string& name, T& value, const std::string& help) {
  CLI::Option* option = app_.add_option(name, value, help);
  if (option->get_items_expected_max() == 1) {
    option->take_last();  // So that a script's options can be overridden by appending.
  } else {
    option->default_str("");
  }
  return Option(option);
}

template Option Options::add(const std::string&, std::string&, const std::string&);
template Option Options::add(const std::string&, int64_t&, const std::string&);
template Option Options::add(const std::string&, double&, const std::string&);
template Option Options::add(const std::string&, std::optional<std::string>&, const std::string&);
template Option Options::add(const std::string&, std::optional<int64_t>&, const std::string&);
template Option Options::add(const std::string&, std::optional<double>&, const std::string&);
template Option Options::add(const std::string&, std::vector<std::string>&, const std::string&);
template Option Options::add(const std::string&, std::vector<int64_t>&, const std::string&);

void Options::flag(const std::string& name, bool& value, const std::string& help) {
  app_.add_flag(name, value, help)->default_str("");
}

void Options::section(const std::string& heading) { app_.option_defaults()->group(heading); }

Option Options::add_choice(const std::string& name, const std::vector<std::string>& words,
                           const std::string& preset, const std::string& help,
                           const std::function<void(size_t)>& choose) {
  const auto on_word = [=](const std::string& word) {
    choose(std::ranges::find(words, word) - words.begin());
  };
  return Option(app_.add_option_function<std::string>(name, on_word, help)
                    ->transform(CLI::IsMember(words, CLI::ignore_case))
                    ->type_name("")
                    ->take_last()
                    ->default_str(preset));
}

void Command::print(const Json& result, std::string_view text) const {
  write_output((json ? to_json_line(result) : std::string(text)) + "\n");
}

void write_output(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output: {}.", std::strerror(errno));
  }
}

int exit_status_of(const std::exception& error) {
  return dynamic_cast<const InputError*>(&error) != nullptr ? kBadInput : kFailure;
}

std::string message_of(const std::exception& error) {
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? "out of memory." : error.what();
}

int run_command_line(std::vector<CommandEntry> commands, int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // A file-size limit is then an error like a full disk.
  try {
    return parse_and_run(commands, argc, argv);
  } catch (const std::exception& error) {
    log_failure(message_of(error));
    return exit_status_of(error);
  }
}

}  // namespace weft::cli
