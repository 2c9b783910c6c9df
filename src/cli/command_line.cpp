#include "cli/command_line.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <map>

#include "core/error.h"
#include "core/log.h"
#include "core/parallel.h"
#include "core/terminal.h"
#include "session/config_file.h"
#include "session/option_values.h"

namespace weft::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadInput = 2;

using Words = std::vector<std::string>;

// The command or group that `words` begin with.
const CLI::App& named_by(const Words& words, const CLI::App& program) {
  const CLI::App* app = &program;
  for (const std::string& word : words) {
    const auto found = app->get_subcommands([&](const auto* sub) { return sub->check_name(word); });
    if (found.empty()) break;
    app = found.front();
  }
  return *app;
}

Words option_names(const CLI::App& app) {
  Words names;
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
  }
  return names;
}

Words command_names(const CLI::App& app) {
  Words names;
  for (const CLI::App* sub : app.get_subcommands({})) names.push_back(sub->get_name());
  return names;
}

// "weft bench train"
std::string full_name(const CLI::App& app) {
  return app.get_parent() == nullptr ? "weft" : full_name(*app.get_parent()) + " " + app.get_name();
}

// What to say of a word that `app` doesn't know.
std::string describe_stray(const std::string& word, const CLI::App& app) {
  const bool is_option = word.starts_with('-');
  if (!is_option && command_names(app).empty()) {
    return fmt::format("{:?} belongs to no option. Put quotes around a value with spaces.", word);
  }
  return describe_unknown(full_name(app), word.substr(0, word.find('=')),
                          is_option ? option_names(app) : command_names(app));
}

struct Arguments {
  Words words;
  std::map<std::string, std::string> places;  // The config file and line of each option.
};

// Replaces --config with the options in its file, except those that were typed too.
Arguments with_config_file(const Words& typed, const Options& options) {
  std::optional<std::string> path;
  Words arguments;
  for (size_t i = 0; i < typed.size(); ++i) {
    if (typed[i].starts_with("--config=")) {
      path = typed[i].substr(9);
    } else if (typed[i] == "--config" && i + 1 < typed.size()) {
      path = typed[++i];
    } else {
      arguments.push_back(typed[i]);
    }
  }
  if (path.value_or("").empty()) return {arguments};

  std::map<std::string, std::string> places;
  for (const Setting& setting : read_config_file(*path)) {
    options.row_for(setting);  // Mistakes are refused even in a setting that is overridden.
    const std::string& name = setting.name;
    const auto gives_it = [&](auto& word) { return word == name || word.starts_with(name + "="); };
    if (std::ranges::any_of(typed, gives_it)) continue;
    places[name] = setting.place;
    for (const std::string& value : setting.values) {
      arguments.push_back(value.empty() ? name : fmt::format("{}={}", name, value));
      if (value.empty()) arguments.emplace_back();
    }
  }
  return {arguments, places};
}

// CLI11 divides the words among the options, and prints --help. The row parses its own values.
void add_to_parser(const Option& row, CLI::App& app) {
  CLI::Option* option = nullptr;
  if (row.is_flag()) {
    option = app.add_flag(row.name, row.help);
  } else {
    option = app.add_option(row.name, CLI::callback_t(), row.help)->type_name(row.type_name());
    if (row.is_list()) {
      option->expected(CLI::detail::expected_max_vector_size);
    } else {
      // The last value counts, so that a script's options can be overridden by appending.
      option->take_last()->default_str(row.text());
    }
  }
  option->group(row.section)->required(row.is_required)->each([row](const std::string& text) {
    try {
      row.set(text);
    } catch (const InputError& error) {
      throw CLI::ValidationError(error.what());
    }
  });
}

void add_to_parser(const Options& options, CLI::App& app) {
  for (const Option& row : options.rows()) add_to_parser(row, app);
}

// Throws CLI::Success for --help and --version.
void parse(CLI::App& program, const CLI::App& app, const Arguments& arguments) {
  try {
    program.parse(Words(arguments.words.rbegin(), arguments.words.rend()));
  } catch (const CLI::Success&) {
    throw;
  } catch (const CLI::ParseError& error) {
    // A misspelt option is the cause of most other errors, such as a required one that is missing.
    Words unknown = program.remaining(/*recurse=*/true);
    std::erase(unknown, "--");
    if (!unknown.empty()) refuse("{}", describe_stray(unknown.front(), app));
    const std::string cause = error.what();  // "--lr: ..." for a bad value.
    const auto place = arguments.places.find(cause.substr(0, cause.find(':')));
    refuse("{}{}. `{} --help` lists the options.",
           place == arguments.places.end() ? "" : place->second + ": ", cause, full_name(app));
  }
}

// The completions of the last of `words`. The shells' scripts in share/ ask for them, and offer
// files when there are none.
Words complete(const Words& words, const CLI::App& program) {
  if (words.empty()) return {};
  const Words before(words.begin(), words.end() - 1);
  if (const auto dashes = std::ranges::find(before, "--"); dashes != before.end())
    return complete({words.begin() + (dashes - before.begin()) + 1, words.end()}, program);
  const CLI::App& app = named_by(before, program);
  Words all;
  if (words.back().starts_with('-')) {
    all = option_names(app);
  } else if (const auto* option = app.get_option_no_throw(before.empty() ? "" : before.back())) {
    const std::string type = option->get_type_name();  // A choice's is {a,b,c}.
    if (const size_t brace = type.find('{'); brace != std::string::npos)
      all = CLI::detail::split(type.substr(brace + 1, type.find('}') - brace - 1), ',');
  } else {
    all = command_names(app);
  }
  std::erase_if(all, [&](const std::string& word) { return !word.starts_with(words.back()); });
  return all;
}

int parse_and_run(std::vector<CommandEntry>& commands, Words words) {
  CLI::App program("Trains and runs language models.", "weft");
  program.set_version_flag("--version", "weft " WEFT_VERSION);
  program.require_subcommand(0, 1);

  std::map<const CLI::App*, Command*> leaves;
  std::map<const CLI::App*, Options> tables;
  for (const auto& [name, summary, command] : commands) {
    const size_t space = name.find(' ');
    CLI::App* parent =
        space == std::string::npos ? &program : program.get_subcommand(name.substr(0, space));
    CLI::App* app = parent->add_subcommand(name.substr(space + 1), summary);
    if (!command) continue;
    Options& options = tables[app] = Options(full_name(*app));
    command->declare(options);
    add_general_options(options, *command);
    add_to_parser(options, *app);
    if (command->passed_on() != nullptr) app->footer("After `--` comes the command: -- train ...");
    leaves[app] = command.get();
  }
  if (!words.empty() && words.front() == "--complete") {
    for (const std::string& word : complete({words.begin() + 1, words.end()}, program))
      write_output(word + "\n");
    return 0;
  }

  const CLI::App& app = named_by(words, program);
  Command* command = leaves[&app];
  const auto dashes = std::ranges::find(words, "--");
  if (command != nullptr && command->passed_on() != nullptr && dashes != words.end()) {
    command->passed_on()->assign(dashes + 1, words.end());
    words.erase(dashes, words.end());
  }
  try {
    parse(program, app,
          command != nullptr ? with_config_file(words, tables[&app]) : Arguments{words});
  } catch (const CLI::Success& request) {
    return program.exit(request);
  }
  if (command == nullptr) {
    log_line(program.help());
    return kBadInput;
  }
  if (command->threads) set_thread_count(static_cast<int>(*command->threads));
  return command->run();
}

}  // namespace

void Command::print(const Json& result, std::string_view text) const {
  print_verbatim(result, printable(text));
}

void Command::print_verbatim(const Json& result, std::string_view text) const {
  write_output((json ? to_json_line(result) : std::string(text)) + "\n");
}

void write_output(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output: {}.", std::strerror(errno));
  }
}

Words parse_command(const std::string& name, const Words& words, Options& options) {
  CLI::App program("", "weft");
  CLI::App* app = &program;
  program.set_help_flag();
  for (const std::string& word : CLI::detail::split(name, ' ')) app = app->add_subcommand(word);
  add_to_parser(options, *app);
  const Arguments arguments = with_config_file(words, options);
  parse(program, *app, arguments);
  return arguments.words;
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
    return parse_and_run(commands, {argv + 1, argv + argc});
  } catch (const std::exception& error) {
    log_failure(message_of(error));
    return exit_status_of(error);
  }
}

}  // namespace weft::cli
