#include "backends/sycl/launch.h"

namespace weft::portable {
namespace {

// A work-group for each expert finds its copies, in their order.
void sort_by_expert(Device& device, const ops::Route& op) {
  const int32_t* choices = integers(op.choices);
  int32_t *places = integers(op.places), *sources = integers(op.sources),
          *groups = integers(op.groups);
  float* load = floats(op.load);
  const int64_t copies = op.choices.size(), k = op.choices.cols;
  for_each_long_row(device, op.logits.cols, [=](WorkGroup team, int64_t expert) {
    const sycl::plus<int32_t> plus;
    const int32_t start =
        team.reduce(copies, 0, plus, [&](int64_t i) { return int32_t{choices[i] < expert}; });
    int32_t end = start;
    for (int64_t first = 0; first < copies; first += team.group.get_local_linear_range()) {
      const int64_t copy = first + team.group.get_local_linear_id();
      const int32_t mine = copy < copies && choices[copy] == expert;
      const int32_t place = end + sycl::exclusive_scan_over_group(team.group, mine, plus);
      if (mine != 0) {
        places[copy] = place;
        sources[place] = static_cast<int32_t>(copy / k);
      }
      end += sycl::reduce_over_group(team.group, mine, plus);
    }
    if (!team.leads()) return;
    if (expert == 0) groups[0] = 0;
    groups[expert + 1] = end;
    if (load != nullptr) load[expert] += static_cast<float>(end - start);
  });
}

}  // namespace

void execute(Device& device, const ops::Route& op) {
  const View logits = op.logits, probabilities = op.probabilities;
  int32_t* choices = integers(op.choices);
  float* weights = floats(op.weights);
  const int64_t experts = op.logits.cols, k = op.choices.cols;
  for_each_row(device, op.logits.rows, [=, normalize = op.normalize](SubGroup team, int64_t t) {
    const float peak = team.largest(experts, [&](int64_t e) { return logits(t, e); });
    const auto mass = [&](int64_t e) { return sycl::exp(logits(t, e) - peak); };
    const float total = team.sum(experts, mass);
    team.each(experts, [&](int64_t e) { probabilities.put(t, e, mass(e) / total); });
    // Each choice is the best that ranks below the last.
    uint64_t last = UINT64_MAX;
    float chosen = 0;
    for (int64_t j = 0; j < k; ++j) {
      last = team.reduce(experts, uint64_t{0}, sycl::maximum<uint64_t>(), [&](int64_t e) {
        const uint64_t rank = rank_with_index(logits(t, e), e);
        return rank < last ? rank : 0;
      });
      chosen += mass(index_in(last));
      if (team.leads()) choices[t * k + j] = index_in(last);
    }
    for (int64_t j = t * k; team.leads() && j < (t + 1) * k; ++j) {
      weights[j] = mass(choices[j]) / (normalize ? chosen : total);
    }
  });
  sort_by_expert(device, op);
  if (op.load) execute(device, ops::ColumnSum{op.probabilities, op.load.slice_rows(1, 1)});
}

void execute(Device& device, const ops::RouteBackward& op) {
  const View grad_logits = op.grad_logits;
  const float *probabilities = floats(op.probabilities), *grad_weights = floats(op.grad_weights),
              *load = floats(op.load);
  const int32_t* choices = integers(op.choices);
  const int64_t experts = op.grad_logits.cols, k = op.choices.cols;
  for_each_row(
      device, op.grad_logits.rows,
      [=, normalize = op.normalize, balance = op.balance](SubGroup team, int64_t t) {
        const float* p = probabilities + t * experts;
        const ops::RouteGradient gradient(p, choices + t * k, grad_weights + t * k, k, normalize);
        const auto grad = [&](int64_t e) { return gradient.of_probability(e) + balance * load[e]; };
        const float expected = team.sum(experts, [&](int64_t e) { return grad(e) * p[e]; });
        team.each(experts, [&](int64_t e) { grad_logits.put(t, e, p[e] * (grad(e) - expected)); });
      });
}

void execute(Device& device, const ops::Combine& op) {
  const View in = op.in, out = op.out;
  const int32_t* places = integers(op.places);
  const float* weights = floats(op.weights);
  const int64_t k = op.in.rows / op.out.rows;
  for_each_element(device, op.out.rows, op.out.cols,
                   [=, accumulate = op.accumulate](int64_t t, int64_t c) {
                     float sum = 0;
                     for (int64_t copy = t * k; copy < (t + 1) * k; ++copy) {
                       sum += (weights != nullptr ? weights[copy] : 1) *
                              in(places != nullptr ? places[copy] : copy, c);
                     }
                     out.put(t, c, sum, accumulate);
                   });
}

void execute(Device& device, const ops::CombineBackward& op) {
  const View in = op.in, grad_out = op.grad_out, grad_in = op.grad_in;
  const int32_t* places = integers(op.places);
  const float* weights = floats(op.weights);
  float* grad_weights = floats(op.grad_weights);
  const int64_t k = op.weights.cols, width = op.in.cols;
  for_each_row(device, op.in.rows, [=](SubGroup team, int64_t copy) {
    const int64_t t = copy / k, place = places != nullptr ? places[copy] : copy;
    const float along = team.sum(width, [&](int64_t c) { return grad_out(t, c) * in(place, c); });
    team.each(width, [&](int64_t c) { grad_in.put(place, c, weights[copy] * grad_out(t, c)); });
    if (team.leads()) grad_weights[copy] = along;
  });
}

}  // namespace weft::portable
