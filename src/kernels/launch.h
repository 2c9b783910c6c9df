#pragma once

// What a portable kernel is written with. It is a function template over a launcher, which calls
// the functions below with WEFT_DEVICE lambdas. Those capture views and numbers by value, and never
// a Tensor. Launches run one after another, and the calls of a body in any order.
//
// A back end supplies the launcher. kernels/host.h is the shortest example. It has:
//
//   kPack                                        how many values it likes to load at once
//   Bf16View                                     PackedView<kPack>, or a faster one for bf16 alone
//   for_each_pack<N>(rows, cols, body)           body(row, col) for every N-th column
//   for_each_row(rows, cols, body)               body(team, row)
//   add_column_sums<N>(rows, cols, totals, body) totals[col + i] += body(row, col)[i]
//   for_each_strip(rows, cols, body)             body(row, col) for every kStrip-th column, where
//                                                each call is long work, such as a whole scan
//   scratch(bytes)

#include <algorithm>
#include <utility>

#include "kernels/team.h"
#include "kernels/view.h"

namespace weft::kernels {

// Calls body(a, b, views...).
template <class Body, class PackView, size_t... I>
struct WithViews {
  Body body;
  PackView views[sizeof...(I)];

  template <class A, class B>
  WEFT_DEVICE auto operator()(const A& a, const B& b) const {
    return body(a, b, views[I]...);
  }
};

template <class PackView, class Body, size_t... I>
WithViews<Body, PackView, I...> with_views(const Body& body, const Tensor* tensors,
                                           std::index_sequence<I...> /*each*/) {
  return {body, {PackView(tensors[I])...}};
}

// Calls start(width, body with views of the tensors), with the fastest views that they all allow.
template <class Launcher, size_t K, class Body, class Start>
void choose_views(const Tensor (&tensors)[K], int64_t cols, const Body& body, const Start& start) {
  constexpr int kPack = Launcher::kPack;
  const auto start_with = [&]<class PackView>() {
    start(std::integral_constant<int, PackView::kWidth>(),
          with_views<PackView>(body, tensors, std::make_index_sequence<K>()));
  };
  bool packs = cols % kPack == 0;
  bool all_bf16 = true;
  for (const Tensor& tensor : tensors) {
    packs = packs && is_packable(tensor, kPack);
    all_bf16 = all_bf16 && (!tensor || tensor.dtype == DType::kBF16);
  }
  if (!packs) return start_with.template operator()<PackedView<1>>();
  if (all_bf16) return start_with.template operator()<typename Launcher::Bf16View>();
  start_with.template operator()<PackedView<kPack>>();
}

// body(row, col) for each element of a [rows, cols] grid.
template <class Launcher, class Body>
void for_each_element(Launcher& launcher, int64_t rows, int64_t cols, const Body& body) {
  launcher.template for_each_pack<1>(rows, cols, body);
}

// body(row, col, views...) for each pack of the grid, with a packed view of each of `tensors`.
// Their width is 1 unless `cols` and all the tensors allow more. The body may also move from `col`
// by `cols` or by any of the tensors' widths.
template <class Launcher, size_t K, class Body>
void for_each_pack(Launcher& launcher, int64_t rows, int64_t cols, const Tensor (&tensors)[K],
                   const Body& body) {
  choose_views<Launcher>(tensors, cols, body,
                         [&]<int N>(std::integral_constant<int, N>, const auto& bound) {
                           launcher.template for_each_pack<N>(rows, cols, bound);
                         });
}

// body(team, row) for each row. `cols` only says how much work a row is.
template <class Launcher, class Body>
void for_each_row(Launcher& launcher, int64_t rows, int64_t cols, const Body& body) {
  launcher.for_each_row(rows, cols, body);
}

// body(team, row, views...), with views as in for_each_pack.
template <class Launcher, size_t K, class Body>
void for_each_row(Launcher& launcher, int64_t rows, int64_t cols, const Tensor (&tensors)[K],
                  const Body& body) {
  choose_views<Launcher>(tensors, cols, body, [&](auto width, const auto& bound) {
    launcher.for_each_row(rows, cols / width, bound);
  });
}

// totals[col] += the sum over the rows of body(row, col), if the fp32 [1, cols] `totals` is
// present.
template <class Launcher, class Body>
void add_column_sums(Launcher& launcher, int64_t rows, const Tensor& totals, const Body& body) {
  if (totals) launcher.template add_column_sums<1>(rows, totals.cols, totals.data<float>(), body);
}

// The same, where body(row, col, views...) returns a pack.
template <class Launcher, size_t K, class Body>
void add_column_sums(Launcher& launcher, int64_t rows, const Tensor& totals,
                     const Tensor (&tensors)[K], const Body& body) {
  if (!totals) return;
  choose_views<Launcher>(
      tensors, totals.cols, body, [&]<int N>(std::integral_constant<int, N>, const auto& bound) {
        launcher.template add_column_sums<N>(rows, totals.cols, totals.data<float>(), bound);
      });
}

// Uninitialised device memory, which lasts until the next call or the operation's end.
template <class T, class Launcher>
T* scratch(Launcher& launcher, int64_t count) {
  return static_cast<T*>(launcher.scratch(count * sizeof(T)));
}

}  // namespace weft::kernels
