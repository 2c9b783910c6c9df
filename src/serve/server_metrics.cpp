#include "serve/server_metrics.h"

#include <fmt/core.h>

namespace weft::serve {
namespace {

std::string_view finish_label(Finish finish) {
  if (finish == Finish::kLength) return "length";
  if (finish == Finish::kCancelled) return "cancelled";
  return finish == Finish::kFailed ? "error" : "stop";
}

}  // namespace

void ServerMetrics::count_response(int status) {
  const std::lock_guard lock(mutex_);
  ++values_.responses[status];
}

void ServerMetrics::count_choice(const ChoiceRecord& record, Finish finish) {
  const std::lock_guard lock(mutex_);
  ++values_.finishes[finish_label(finish)];
  values_.prompt_tokens += record.prompt_tokens;
  if (record.new_tokens > 0) values_.first_token.observe(record.first_s);
  if (finish == Finish::kCancelled || finish == Finish::kFailed) return;
  values_.whole.observe(record.last_s);
  if (const auto gaps = static_cast<double>(record.new_tokens - 1); gaps > 0)
    values_.per_token.observe((record.last_s - record.first_s) / gaps);
}

void ServerMetrics::set_engine_counts(const Engine::Counts& counts) {
  const std::lock_guard lock(mutex_);
  values_.engine = counts;
}

std::string ServerMetrics::text() const {
  std::unique_lock lock(mutex_);
  const Values now = values_;
  lock.unlock();

  std::string text;
  const auto describe = [&](std::string_view name, std::string_view type, std::string_view help) {
    text += fmt::format("# HELP weft_{0} {1}.\n# TYPE weft_{0} {2}\n", name, help, type);
  };
  const auto number = [&](std::string_view name, auto value, std::string_view help) {
    describe(name, name.ends_with("_total") ? "counter" : "gauge", help);
    text += fmt::format("weft_{} {}\n", name, value);
  };
  const auto by_label = [&](std::string_view name, std::string_view label, const auto& counts,
                            std::string_view help) {
    describe(name, "counter", help);
    for (const auto& [value, count] : counts)
      text += fmt::format("weft_{}{{{}=\"{}\"}} {}\n", name, label, value, count);
  };
  const auto histogram = [&](std::string_view name, const Histogram& seen, std::string_view help) {
    describe(name, "histogram", help);
    text += seen.samples(name);
  };

  const Engine::Counts& engine = now.engine;
  number("requests_running", engine.running, "Choices that are being generated");
  number("requests_waiting", engine.waiting, "Choices that wait for room");
  number("cache_usage_ratio", engine.cache_use, "The share of the KV cache that they hold");
  number("prompt_tokens_total", now.prompt_tokens, "Prompt tokens of the finished choices");
  number("cached_tokens_total", engine.reused_tokens, "Tokens that were found in the cache");
  number("generation_tokens_total", engine.sampled_tokens, "Generated tokens");
  number("preemptions_total", engine.preemptions, "Choices that had to give up their cache");
  number("engine_steps_total", engine.steps, "Passes of the model");
  by_label("requests_finished_total", "reason", now.finishes, "Choices that have ended");
  by_label("http_responses_total", "status", now.responses, "HTTP responses");
  histogram("time_to_first_token_seconds", now.first_token, "From arrival to the first token");
  histogram("time_per_output_token_seconds", now.per_token, "A choice's mean time between tokens");
  histogram("request_duration_seconds", now.whole, "From arrival to the last token");
  return text;
}

void ServerMetrics::Histogram::observe(double seconds) {
  for (size_t i = 0; i < kBounds.size(); ++i) at_most[i] += seconds <= kBounds[i] ? 1 : 0;
  ++count;
  sum += seconds;
}

std::string ServerMetrics::Histogram::samples(std::string_view name) const {
  std::string lines;
  for (size_t i = 0; i < kBounds.size(); ++i)
    lines += fmt::format("weft_{}_bucket{{le=\"{}\"}} {}\n", name, kBounds[i], at_most[i]);
  return lines +
         fmt::format("weft_{0}_bucket{{le=\"+Inf\"}} {1}\nweft_{0}_sum {2}\nweft_{0}_count {1}\n",
                     name, count, sum);
}

}  // namespace weft::serve
