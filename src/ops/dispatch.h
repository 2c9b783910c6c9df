#pragma once

// How a back end runs an operation: with its own kernel, called an override, if it has one that
// accepts the arguments, and otherwise with the portable kernel on its launcher.

#include <type_traits>

#include "ops/op.h"

namespace weft::ops {

// overrides(op) exists only for the operations that the back end overrides. An override that may
// decline returns whether it ran. One that returns nothing always runs, and the portable kernel is
// then not compiled for this back end.
template <class Launcher, class Overrides>
struct Dispatcher {
  Launcher& launcher;
  const Overrides& overrides;

  template <class Operation>
  void operator()(const Operation& op) const {
    if constexpr (std::is_invocable_r_v<bool, Overrides, Operation>) {
      if (!overrides(op)) run_portable(op);
    } else if constexpr (std::is_invocable_v<Overrides, Operation>) {
      overrides(op);
    } else {
      run_portable(op);
    }
  }

  // An operation that is made of others takes a third argument, with which it runs them.
  template <class Operation>
  void run_portable(const Operation& op) const {
    if constexpr (requires { kernels::launch(launcher, op, *this); }) {
      kernels::launch(launcher, op, *this);
    } else {
      kernels::launch(launcher, op);
    }
  }
};

template <class Launcher, class Overrides>
void dispatch(const Op& op, Launcher launcher, const Overrides& overrides) {
  std::visit(Dispatcher<Launcher, Overrides>{launcher, overrides}, op);
}

}  // namespace weft::ops
