#include "backends/trace/wrapper.h"

#include <algorithm>
#include <cstdlib>

#include "backends/trace/trace.h"
#include "core/log.h"

namespace weft::trace {
namespace {

class Log : public Wrapper {
 public:
  using Wrapper::Wrapper;

 private:
  // The line comes first and the device is waited for, so the last line names a call that fails.
  void observe(const ops::Op& op, const ops::Signature& signature) override {
    note("{}{}: {}", path(), signature.name, describe_arguments(signature));
    inner().execute(op);
    inner().finish();
  }
};

}  // namespace

void Wrapper::execute(const ops::Op& op) {
  ops::Op copy = op;
  observe(op, ops::signature_of(copy));
}

void Wrapper::enter(std::string_view name) {
  std::ranges::replace(scopes_.emplace_back(name), ' ', '-');
  inner_->enter(name);
}

void Wrapper::leave() {
  inner_->leave();
  scopes_.pop_back();
}

std::string Wrapper::path() const {
  std::string joined;
  for (const std::string& scope : scopes_) joined += scope + '/';
  return joined;
}

int64_t Wrapper::step() const {
  constexpr std::string_view kStep = "step-";
  return !scopes_.empty() && scopes_[0].starts_with(kStep) ? std::atoll(&scopes_[0][kStep.size()])
                                                           : 0;
}

std::string describe_arguments(const ops::Signature& signature) {
  std::string text;
  for (const ops::Argument& argument : signature.arguments) {
    if (!*argument.tensor) continue;
    text += fmt::format("{}{} {}", text.empty() ? "" : ", ", argument.name,
                        argument.tensor->describe());
  }
  return text;
}

std::unique_ptr<Backend> with_log(std::unique_ptr<Backend> inner) {
  return std::make_unique<Log>(std::move(inner));
}

}  // namespace weft::trace
