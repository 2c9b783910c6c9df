#include "serve/query.h"

#include <charconv>

#include "core/error.h"
#include "serve/chat_query.h"
#include "serve/fields.h"
#include "serve/limits.h"

namespace weft::serve {
namespace {

// These don't change the result.
constexpr const char* kIgnoredFields[] = {
    "metadata",     "prediction", "priority", "prompt_cache_key",  "prompt_cache_retention",
    "service_tier", "request_id", "store",    "safety_identifier", "user"};

// OpenAI's and vLLM's fields that aren't implemented. Clients often send them with these values,
// which change nothing.
constexpr std::string_view kNeutralValues = R"({
  "add_generation_prompt": true, "bad_words": [], "continue_final_message": false,
  "include_stop_str_in_output": false, "length_penalty": 1, "min_tokens": 0,
  "modalities": ["text"], "skip_special_tokens": false, "suffix": "", "use_beam_search": false})";

void refuse_unimplemented(KnownFields& fields) {
  static const Json neutral = parse_json(kNeutralValues, "the neutral values");
  for (const auto& [key, value] : neutral.items()) {
    if (const Field field = fields[key]; field && field.json() != value)
      field.reject("is implemented only as " + to_json_line(value), "unsupported_parameter");
  }
  for (const char* key : kIgnoredFields) fields[key];
  fields.refuse_others();
}

Tokens read_token_ids(const Field& list, int64_t least, int64_t most) {
  Tokens ids;
  for (const Field& id : list.items(least, most)) ids.push_back(id.integer(0, INT32_MAX));
  return ids;
}

std::map<int32_t, float> read_logit_bias(const Field& biases) {
  std::map<int32_t, float> by_token;
  for (const auto& [key, value] : biases.object().items()) {
    int32_t id = -1;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
    if (end != key.data() + key.size() || id < 0) biases.reject("should have token ids as keys");
    by_token[id] = biases[key].number(-100, 100);
  }
  return by_token;
}

void read_sampling(KnownFields& fields, Query& query) {
  Sampling& sampling = query.sampling;
  const auto read = [&](const char* key, float& setting, double least, double most) {
    if (const Field field = fields[key]) setting = field.number(least, most);
  };
  read("temperature", sampling.temperature, 0, 2);
  read("top_p", sampling.top_p, 0, 1);
  read("min_p", sampling.min_p, 0, 1);
  read("presence_penalty", sampling.presence_penalty, -2, 2);
  read("frequency_penalty", sampling.frequency_penalty, -2, 2);
  read("repetition_penalty", sampling.repetition_penalty, 1e-3, 1e3);
  if (const Field top_k = fields["top_k"])
    sampling.top_k = std::max<int64_t>(top_k.integer(-1, INT32_MAX), 0);
  if (const Field biases = fields["logit_bias"]) sampling.logit_bias = read_logit_bias(biases);
  if (const Field seed = fields["seed"]) query.seed = seed.integer(INT64_MIN, INT64_MAX);
  if (const Field n = fields["n"]) query.samples = n.integer(1, kMostSamples);
  if (const Field best_of = fields["best_of"]; best_of && best_of.json() != query.samples)
    best_of.reject("is implemented only where it equals n", "unsupported_parameter");
}

void read_ending(KnownFields& fields, Query& query) {
  // A completion of no tokens still scores its prompt.
  for (const char* key : {"max_tokens", "max_completion_tokens"}) {
    if (const Field most = fields[key])
      query.max_tokens = most.integer(query.is_chat() ? 1 : 0, INT32_MAX);
  }
  if (const Field given = fields["stop"]) {
    query.stops.emplace();
    const bool is_list = given.json().is_array();
    for (const Field& stop : is_list ? given.items(0, kMostStops) : std::vector{given}) {
      if (stop.text().empty() || std::ssize(stop.text()) > kMostStopBytes)
        stop.reject(fmt::format("should have from 1 to {} bytes", kMostStopBytes));
      query.stops->push_back(stop.text());
    }
  }
  if (const Field ids = fields["stop_token_ids"])
    query.stop_tokens = read_token_ids(ids, 0, kMostStops);
  query.ignore_eos = fields.flag("ignore_eos");
}

void read_response_format(const Field& format, Query& query) {
  query.has_response_format = true;
  const std::string& type = format["type"].one_of({"text", "json_object", "json_schema"});
  if (type == "text") return;
  Json schema = {{"type", "object"}};
  if (type == "json_schema") {
    const Field given = format["json_schema"]["schema"];
    schema = given.json().is_boolean() ? given.json() : given.object();
  }
  query.rules.schema = std::make_shared<Json>(std::move(schema));
  query.rules.schema_name = "response_format";
}

void read_delivery(KnownFields& fields, Query& query) {
  query.return_token_ids = fields.flag("return_token_ids");
  query.stream = fields.flag("stream");
  if (const Field given = fields["stream_options"]) {
    KnownFields options(given);
    query.usage_at_end = options.flag("include_usage");
    query.usage_in_every_chunk = options.flag("continuous_usage_stats") && query.usage_at_end;
    options.flag("include_obfuscation");
    options.refuse_others();
  }
}

// `prompt` is a text, a list of token ids, or a list of either.
void read_completion(KnownFields& fields, Query& query) {
  const Field given = fields["prompt"];
  const Json& json = given.json();
  const bool is_batch = json.is_array() && !json.empty() && !json[0].is_number();
  const int64_t most = kMostChoices / query.samples;
  for (const Field& prompt : is_batch ? given.items(1, most) : std::vector{given}) {
    if (prompt.json().is_array()) {
      query.prompts.emplace_back(read_token_ids(prompt, 1, kMostValues));
    } else {
      query.prompts.emplace_back(prompt.text());
    }
  }
  query.echo = fields.flag("echo");
  if (const Field count = fields["logprobs"]; count && count.json() != false)
    query.alternatives = count.integer(0, kMostAlternatives);
}

}  // namespace

Query parse_query(Api api, std::string_view body, const Sampling& defaults) {
  const Json json = parse_bounded_json(body, "the request");
  KnownFields fields(Field(&json, ""));
  Query query{.api = api, .sampling = defaults};
  if (const Field model = fields["model"]) query.model = model.text();
  read_sampling(fields, query);
  read_ending(fields, query);
  read_delivery(fields, query);
  if (const Field format = fields["response_format"]) read_response_format(format, query);
  query.is_chat() ? read_chat(fields, query) : read_completion(fields, query);
  refuse_unimplemented(fields);
  return query;
}

}  // namespace weft::serve
