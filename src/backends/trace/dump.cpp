#include <fcntl.h>
#include <fnmatch.h>

#include <algorithm>
#include <map>

#include "backends/trace/trace.h"
#include "backends/trace/wrapper.h"
#include "core/error.h"
#include "core/log.h"
#include "formats/npy.h"

namespace weft::trace {
namespace {

class Dump : public Wrapper {
 public:
  Dump(std::unique_ptr<Backend> inner, DumpSettings settings)
      : Wrapper(std::move(inner)), settings_(std::move(settings)) {
    if (std::filesystem::exists(settings_.folder / kDumpIndex)) {
      refuse("--dump {}: it holds a dump already. Remove it, or name another folder.",
             settings_.folder.string());
    }
    make_folder(settings_.folder);
  }
  ~Dump() override {
    if (std::uncaught_exceptions() > 0) return;
    note("dumped {} tensors into {}{}", count_, settings_.folder.string(),
         count_ > 0 ? "" : ": nothing matched --dump-names and --dump-steps");
  }

 private:
  void observe(const ops::Op& op, const ops::Signature& signature) override {
    if (const auto* head = std::get_if<ops::LogitLoss>(&op)) return observe_in_parts(*head);
    inner().execute(op);
    if (!std::holds_alternative<ops::Fill>(op)) write_results(signature);
  }

  // A back end may never write the logits, and leaves factors of its own beside their gradient. So
  // the logits are computed once more, and the factors are applied at once.
  void observe_in_parts(ops::LogitLoss op) {
    if (!is_dumping()) return inner().execute(op);
    run(op.matmul());
    inner().execute(op);
    if (op.loss.weights) {
      inner().run(ops::Combine{.in = op.loss.logits, .weights = op.factors, .out = op.loss.logits});
      inner().run(ops::Fill{op.factors, 1});
    }
    write_results(op.loss.signature());
  }

  bool is_dumping() const { return std::ranges::count(settings_.steps, step()) > 0; }

  void write_results(const ops::Signature& signature) {
    if (!is_dumping()) return;
    const std::string call = path() + std::string(signature.name);
    const int64_t number = calls_[call]++;
    for (const ops::Argument& argument : signature.arguments) {
      const bool written =
          argument.access == ops::Access::kWrite || argument.access == ops::Access::kUpdate;
      const std::string name = fmt::format("{}.{}.{}", call, number, argument.name);
      if (*argument.tensor && written && wanted(name)) write(name, *argument.tensor);
    }
  }

  bool wanted(const std::string& name) const {
    return settings_.names.empty() ||
           std::ranges::any_of(settings_.names, [&](const std::string& pattern) {
             return fnmatch(fmt::format("*{}*", pattern).c_str(), name.c_str(), 0) == 0;
           });
  }

  // The index grows as the run goes, so a run that crashes leaves a dump that can be compared.
  void write(const std::string& name, const Tensor& tensor) {
    const Path file = settings_.folder / (name + ".npy");
    make_folder(file.parent_path());
    write_npy(file, inner().to_host(tensor));
    File(settings_.folder / kDumpIndex, O_WRONLY | O_CREAT | O_APPEND)
        .write(fmt::format("{}\t{}\n", name, name_of(tensor.dtype)));
    ++count_;
  }

  DumpSettings settings_;
  std::map<std::string, int64_t> calls_;
  int64_t count_ = 0;
};

}  // namespace

std::unique_ptr<Backend> with_dump(std::unique_ptr<Backend> inner, DumpSettings settings) {
  return std::make_unique<Dump>(std::move(inner), std::move(settings));
}

}  // namespace weft::trace
