// weft.lib._native: the jobs that run in Python's own process. Options come as the command line's
// text, and results go back as JSON text. python/weft gives them their Python form.

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/error.h"
#include "core/parallel.h"
#include "session/config_file.h"
#include "session/custom_loop.h"
#include "session/job_options.h"
#include "session/session.h"
#include "session/text_generator.h"

namespace nb = nanobind;

namespace weft {
namespace {

using Keywords = std::map<std::string, std::vector<std::string>>;
using Declare = std::function<void(Options&, JobConfig&)>;

// `owner` is the function that took the keywords.
JobConfig configure(const std::string& owner, const Keywords& keywords, const Declare& declare,
                    JobConfig config = {}) {
  GeneralOptions general;
  Options table(owner);
  declare(table, config);
  add_general_options(table, general);
  std::vector<Setting> given;
  for (const auto& [keyword, values] : keywords)
    given.push_back({option_name(keyword), values, owner});
  set_options(table, given, general.config_file);
  if (general.threads) set_thread_count(static_cast<int>(*general.threads));
  return config;
}

// Python runs signal handlers inside the function too, and a sink must not throw.
std::function<void(std::string_view)> line_sink(nb::handle function) {
  return [function](std::string_view line) {
    const nb::gil_scoped_acquire gil;
    try {
      function(nb::bytes(line.data(), line.size()));
    } catch (nb::python_error& error) {
      if (!error.matches(PyExc_KeyboardInterrupt)) return error.discard_as_unraisable(function);
      PyErr_SetInterrupt();
    }
  };
}

// The Python objects that own the jobs keep both functions alive.
LogSink sink_of(nb::handle note, nb::handle progress) {
  return {line_sink(note), line_sink(progress)};
}

void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// The options of one call that generates, on top of those that its model was loaded with.
struct Call {
  Call(const JobConfig& loaded, const Prompter& usual, const ModelFiles& files,
       const Keywords& keywords)
      : config(configure(
            "generate", keywords,
            [](Options& table, JobConfig& c) {
              table.take(job_options(c), {"Generation", "Prompts", "--chat", "--seed"});
            },
            loaded)),
        prompter(usual.with_sampling_of(config, files)) {}

  JobConfig config;
  Prompter prompter;
};

class LoadedModel {
 public:
  LoadedModel(const Keywords& keywords, const LogSink& sink)
      : config_(configure("load", keywords,
                          [](Options& table, JobConfig& c) {
                            table.take(job_options(c), {"Model", "--seq", "--chat-template",
                                                        "--template-arg", "Engine", "Device"});
                          })),
        log_{sink},
        generator_(config_, sink),
        engine_(generator_.load_for_calls(config_.data.seq)) {}

  std::string generate(const std::string& prompts, const Keywords& keywords) {
    const LogScope log_scope(log_);
    const Call call(config_, generator_.prompter(), generator_.files(), keywords);
    return to_json_line(answer_prompts(engine_, call.prompter, call.config,
                                       parse_json(prompts, "the prompts"), check_signals));
  }

 private:
  JobConfig config_;
  Log log_;
  TextGenerator generator_;
  Engine& engine_;
};

struct PythonLoop {
  PythonLoop(const Keywords& keywords, const LogSink& sink)
      : config(configure("Loop", keywords,
                         [](Options& table, JobConfig& c) {
                           table.take(
                               job_options(c),
                               {"Model", "--batch", "--seq", "--chat-template", "--template-arg",
                                "Memory", "Method", "--optimizer", "--beta1", "--beta2", "--eps",
                                "--weight-decay", "--clip", "Engine", "Device"});
                         })),
        loop(config, sink) {}

  JobConfig config;
  CustomLoop loop;
  uint64_t calls = 0;
};

template <class Job>
void construct(Job* job, const Keywords& keywords, nb::handle note, nb::handle progress) {
  new (job) Job(keywords, sink_of(note, progress));
}

constexpr nb::call_guard<nb::gil_scoped_release> kWithoutGil;

void define_session(nb::module_& module) {
  nb::class_<Session>(module, "Session")
      .def(
          "__init__",
          [](Session* session, const Keywords& keywords, nb::handle note, nb::handle progress) {
            JobConfig config = configure("train", keywords, add_training_options);
            if (config.ranks.count.value_or(1) != 1)
              refuse("a job in this process has one rank. Give --ranks to train() as a keyword.");
            new (session) Session(std::move(config), {sink_of(note, progress)});
          },
          kWithoutGil)
      .def(
          "step", [](Session& s) { return to_json_line(s.step()); }, kWithoutGil)
      .def(
          "evaluate", [](Session& s) { return to_json_line(s.evaluate()); }, kWithoutGil)
      .def("save", &Session::save, kWithoutGil)
      .def(
          "finish", [](Session& s) { return to_json_line(s.finish().metrics); }, kWithoutGil)
      .def("done", &Session::done)
      .def("steps_done", &Session::steps_done)
      .def("total_steps", &Session::total_steps);
}

void define_loop(nb::module_& module) {
  using Examples = std::vector<std::pair<Tokens, std::vector<float>>>;
  nb::class_<PythonLoop>(module, "Loop")
      .def("__init__", construct<PythonLoop>, kWithoutGil)
      .def(
          "run",
          [](PythonLoop& self, const Examples& given, bool learns) {
            std::vector<CustomLoop::Example> examples;
            for (const auto& [ids, weights] : given) examples.push_back({ids, weights});
            return self.loop.run(examples, learns);
          },
          kWithoutGil)
      .def(
          "update", [](PythonLoop& self, double lr) { return self.loop.update(lr); }, kWithoutGil)
      .def(
          "generate",
          [](PythonLoop& self, const std::string& prompts, const Keywords& keywords) {
            // The loop's own seed must not give every call the same random numbers.
            JobConfig usual = self.config;
            usual.model.seed =
                RandomKey().with(usual.model.seed.value_or(0)).bits(self.calls++) >> 1;
            usual.generation.repetition_penalty = 1;
            const Call call(usual, self.loop.prompter(), self.loop.files(), keywords);
            return to_json_line(self.loop.sample(
                call.prompter, call.config, parse_json(prompts, "the prompts"), check_signals));
          },
          kWithoutGil)
      .def("encode",
           [](PythonLoop& self, const std::string& text) {
             return self.loop.prompter().tokenizer().encode(text, {});
           })
      .def(
          "save",
          [](PythonLoop& self, const std::string& out, bool overwrite) {
            self.loop.save(out, overwrite);
          },
          kWithoutGil);
}

std::vector<std::string> option_names() {
  JobConfig config;
  GeneralOptions general;
  Options table = job_options(config);
  add_general_options(table, general);
  std::vector<std::string> names;
  for (const Option& row : table.rows()) names.push_back(row.name);
  return names;
}

}  // namespace
}  // namespace weft

NB_MODULE(_native, module) {
  using namespace weft;
  module.attr("version") = WEFT_VERSION;
  const nb::exception<Error> error(module, "Error");
  const nb::exception<InputError> input_error(module, "InputError", error);
  module.def("option_names", option_names);
  define_session(module);
  define_loop(module);
  nb::class_<LoadedModel>(module, "Model")
      .def("__init__", construct<LoadedModel>, kWithoutGil)
      .def("generate", &LoadedModel::generate, kWithoutGil);
}
