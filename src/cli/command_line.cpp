#include "cli/command_line.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <map>

#include "session/config_file.h"
#include "session/option_values.h"
#include "core/error.h"
#include "core/log.h"
#include "core/parallel.h"

namespace weft::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadInput = 2;

using Words = std::vector<std::string>;

// The command or group that the first of `words` name.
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
std::string describe_unknown(const std::string& word, const CLI::App& app) {
  const bool is_option = word.starts_with('-');
  if (!is_option && command_names(app).empty()) {
    return fmt::format("{:?} belongs to no option. Put quotes around a value with spaces.", word);
  }
  const std::string name = word.substr(0, word.find('='));
  const std::optional<std::string> meant =
      suggest_name(name, is_option ? option_names(app) : command_names(app));
  return fmt::format("`{}` has no {} {}. {}", full_name(app), is_option ? "option" : "command",
                     name,
                     meant ? fmt::format("Did you mean {}?", *meant) : "Its --help lists them.");
}

struct Arguments {
  Words words;
  std::map<std::string, std::string> places;  // Of the options that came from a config file.
};

// The arguments without --config, then those of its file that they don't already give.
Arguments with_config_file(const Words& typed, const CLI::App& app) {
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
    const std::string name = "--" + setting.name;
    const CLI::Option* option = app.get_option_no_throw(name);
    if (name == "--config") refuse("{}: a config file can't name another.", setting.place);
    if (option == nullptr) refuse("{}: {}", setting.place, describe_unknown(name, app));
    if (setting.values.size() > 1 && option->get_items_expected_max() <= 1) {
      refuse("{}: `{}` takes one value, and has a list of {}. Keep one.", setting.place,
             setting.name, setting.values.size());
    }
    const auto gives_it = [&](auto& word) { return word == name || word.starts_with(name + "="); };
    if (std::ranges::any_of(typed, gives_it)) continue;
    places[name] = setting.place;
    for (const std::string& value : setting.values) {
      if (value.empty() && option->get_items_expected_max() == 0) {
        refuse("{}: `{}` needs true or false.", setting.place, setting.name);
      }
      arguments.push_back(value.empty() ? name : fmt::format("{}={}", name, value));
      if (value.empty()) arguments.emplace_back();
    }
  }
  return {arguments, places};
}

void declare_all(Command& command, CLI::App& app) {
  Options options(app);
  command.declare(options);
  options.section("General");
  options.flag("--json", command.json, "Print the result as one JSON object");
  options.add("--threads", command.threads, "Host threads of each rank (default: all cores)")
      .within(1, 4096);
  app.add_option("--config", "Read further options from this YAML, TOML or JSON file")
      ->type_name("TEXT");
  if (command.passed_on() != nullptr) app.footer("After `--` comes the command: -- train ...");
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
    if (!unknown.empty()) refuse("{}", describe_unknown(unknown.front(), app));
    const std::string cause = error.what();  // "--lr: ..." for a bad value.
    const auto place = arguments.places.find(cause.substr(0, cause.find(':')));
    refuse("{}{}. `{} --help` lists the options.",
           place == arguments.places.end() ? "" : place->second + ": ", cause, full_name(app));
  }
}

// Has `option` check each value with `normalize`, and take the spelling that it gives.
void check_values(CLI::Option& option, std::string (*normalize)(std::string_view)) {
  option.transform([=](const std::string& text) {
    try {
      return normalize(text);
    } catch (const InputError& error) {
      throw CLI::ValidationError(error.what());
    }
  });
}

template <class T, class Value>
constexpr bool kHolds = std::is_same_v<T, Value> || std::is_same_v<T, std::optional<Value>> ||
                        std::is_same_v<T, std::vector<Value>>;

// What may stand as the last of `words`. The shells' scripts in share/ ask for it, and offer files
// when there is nothing.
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
  program.option_defaults()->always_capture_default();
  program.require_subcommand(0, 1);

  std::map<const CLI::App*, Command*> leaves;
  for (const auto& [name, summary, command] : commands) {
    const size_t space = name.find(' ');
    CLI::App* parent =
        space == std::string::npos ? &program : program.get_subcommand(name.substr(0, space));
    CLI::App* app = parent->add_subcommand(name.substr(space + 1), summary);
    if (!command) continue;
    declare_all(*command, *app);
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
    parse(program, app, with_config_file(words, app));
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
  if (kHolds<T, int64_t>) check_values(*option, as_whole_number);
  if (kHolds<T, double>) check_values(*option, as_number);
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
  check_values(*app_.add_flag(name, value, help)->default_str(""), as_truth_value);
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

Words parse_arguments(Command& command, Words words) {
  CLI::App program;
  CLI::App& app = *program.add_subcommand(words.at(0));
  app.set_help_flag();
  program.set_help_flag();
  declare_all(command, app);
  const Arguments arguments = with_config_file(words, app);
  parse(program, app, arguments);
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
