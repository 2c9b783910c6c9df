#include "scoring/reward_command.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace weft {
namespace {

constexpr size_t kMostOpenQuestions = 16384, kMostUnsentBytes = 64 * kMiB;
constexpr size_t kLongestAnswer = 4 * kMiB;
constexpr double kPollSeconds = 0.1;

// Sums and squares of larger numbers could overflow.
bool is_score(const Json& value) {
  return value.is_null() || (value.is_number() && std::abs(value.get<double>()) <= 1e30);
}

// Nothing for anything but an answer. JSON has no NaN, and the parser refuses a number that
// overflows.
std::optional<Json> parse_answer(std::string_view line) try {
  if (line.find('\0') != std::string_view::npos) return {};
  Json answer = parse_json(line, "the answer");
  if (answer.is_array()) return {};
  for (const auto& [name, value] : answer.items()) {
    if (name == kMessages ? !value.is_array() && !value.is_null() : !is_score(value)) return {};
  }
  return std::make_optional(std::move(answer));
} catch (const InputError&) {
  return {};
}

}  // namespace

void blame_reward_command(std::string_view what) {
  throw RewardError(fmt::format("--reward-command {}", what));
}

// Python would otherwise keep its answers in a buffer.
RewardCommand::RewardCommand(const std::string& command, double timeout)
    : timeout_(timeout), process_("export PYTHONUNBUFFERED=1; " + command) {}

void RewardCommand::ask(const std::string& line, std::string where, OnAnswer on_answer) {
  unsent_.append(line).push_back('\n');
  open_.push_back({std::move(where), std::move(on_answer)});
  exchange(0);
  while (open_.size() > kMostOpenQuestions || unsent_.size() > kMostUnsentBytes)
    exchange(kPollSeconds);
}

void RewardCommand::wait() {
  while (!open_.empty()) exchange(kPollSeconds);
}

// Its input ends as soon as all is sent, which also makes a program flush its output.
void RewardCommand::finish() {
  is_finishing_ = true;
  wait();
  const std::optional<int> status = process_.exit_status(1);
  exchange(0);
  if (status.value_or(0) != 0)
    blame_reward_command(fmt::format("exited with status {} at its end.", *status));
}

void RewardCommand::exchange(double seconds) {
  process_.wait(!unsent_.empty(), seconds);
  if (const size_t sent = unsent_.empty() ? 0 : process_.write(unsent_); sent > 0) {
    silence_ = {};  // It may be waiting for the rest of a round.
    unsent_.erase(0, sent);
  }
  if (is_finishing_ && unsent_.empty()) process_.end_input();

  const bool has_ended = !process_.read(received_);
  if (has_ended && !received_.empty()) received_ += '\n';
  size_t start = 0;
  for (size_t end = 0; (end = received_.find('\n', start)) != std::string::npos; start = end + 1)
    deliver(std::string_view(received_).substr(start, end - start));
  received_.erase(0, start);
  if (received_.size() > kLongestAnswer)
    blame_reward_command("wrote a line that is far too long for an answer.");
  if (open_.empty()) return;

  const std::string& where = open_.front().where;
  if (has_ended) {
    const std::optional<int> status = process_.exit_status(1);
    blame_reward_command(fmt::format(
        "{} before it answered for {}. It is started once, and must answer each line of its input.",
        status ? fmt::format("exited with status {}", *status) : "closed its output", where));
  }
  if (silence_.seconds() > timeout_) {
    blame_reward_command(fmt::format(
        "gave no answer for {} within {} s. Have it flush its output after each line, or raise "
        "--reward-timeout.",
        where, timeout_));
  }
}

void RewardCommand::deliver(std::string_view line) {
  const std::string shown = to_json_line(line.substr(0, 80));
  if (open_.empty()) {
    blame_reward_command(fmt::format(
        "wrote more lines than it was given: {}. Have it write all else to standard error.",
        shown));
  }
  const std::optional<Json> answer = parse_answer(line);
  if (!answer) {
    blame_reward_command(fmt::format(
        "answered {} for {}, and should write a number, null, or a JSON object of named numbers. "
        "Have it write all else to standard error.",
        shown, open_.front().where));
  }
  open_.front().on_answer(*answer);
  open_.pop_front();
  silence_ = {};
}

}  // namespace weft
