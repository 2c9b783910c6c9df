#include "backends/cuda/kernel.cuh"

namespace weft::cuda {
namespace {

template <class T>
void choose(Device& device, const ops::Route& op) {
  const Matrix<T> logits = op.logits;
  const Matrix<float> probabilities = op.probabilities, weights = op.weights;
  const Matrix<int32_t> choices = op.choices;
  const int experts = op.logits.cols, k = op.choices.cols;
  for_each_warp(device, op.logits.rows,
                [=, normalize = op.normalize] __device__(int64_t t, int lane) {
                  // A NaN counts as the lowest, so that the choices are always k different experts.
                  const auto logit = [&](int e) { return fmaxf(logits(t, e), -INFINITY); };
                  float peak = -INFINITY, total = 0;
                  for (int e = lane; e < experts; e += 32) peak = fmaxf(peak, logit(e));
                  peak = across_warp<Larger>(peak);
                  for (int e = lane; e < experts; e += 32)
                    total += expf(static_cast<float>(logits(t, e)) - peak);
                  total = across_warp(total);
                  for (int e = lane; e < experts; e += 32)
                    probabilities(t, e) = expf(logit(e) - peak) / total;

                  float last = INFINITY, chosen_total = 0;
                  int last_expert = -1;
                  for (int j = 0; j < k;
                       ++j) {  // The best that comes after the last, in the order of choice.
                    float best = -INFINITY;
                    int expert = experts;
                    for (int e = lane; e < experts; e += 32) {
                      const bool left = logit(e) < last || (logit(e) == last && e > last_expert);
                      if (left && (logit(e) > best || expert == experts))
                        best = logit(e), expert = e;
                    }
                    last = across_warp<Larger>(best);
                    last_expert = __reduce_min_sync(kAllLanes, best == last ? expert : experts);
                    const float weight = expf(last - peak) / total;
                    chosen_total += weight;
                    if (lane == j % 32) choices(t, j) = last_expert, weights(t, j) = weight;
                  }
                  for (int j = lane; normalize && j < k; j += 32) weights(t, j) /= chosen_total;
                });
}

// A block finds one expert's copies. Each warp takes a stretch of all the choices: it counts,
// learns where its own go, and then places them in order.
__global__ void __launch_bounds__(1024)
    sort_kernel(const int32_t* choices, int copies, int k, int32_t* places, int32_t* sources,
                int32_t* groups, float* load) {
  __shared__ int lower[32], equal[32];
  const int expert = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int stretch = round_up(ceil_div(copies, 32), 32), begin = warp * stretch,
            end = min(copies, begin + stretch);
  int own_lower = 0, own_equal = 0;
#pragma unroll 8
  for (int i = begin + lane; i < end; i += 32)
    own_lower += choices[i] < expert, own_equal += choices[i] == expert;
  own_lower = __reduce_add_sync(kAllLanes, own_lower);
  own_equal = __reduce_add_sync(kAllLanes, own_equal);
  if (lane == 0) lower[warp] = own_lower, equal[warp] = own_equal;
  __syncthreads();
  const int start = __reduce_add_sync(kAllLanes, lower[lane]),
            count = __reduce_add_sync(kAllLanes, equal[lane]);
  int place = start + __reduce_add_sync(kAllLanes, lane < warp ? equal[lane] : 0);
#pragma unroll 4
  for (int i = begin + lane; i - lane < end; i += 32) {
    const bool own = i < end && __ldg(&choices[i]) == expert;
    const unsigned owners = __ballot_sync(kAllLanes, own);
    if (own) {
      const int row = place + __popc(owners & ((1U << lane) - 1));
      places[i] = row;
      sources[row] = i / k;
    }
    place += __popc(owners);
  }
  if (threadIdx.x != 0) return;
  if (expert == 0) groups[0] = 0;
  groups[expert + 1] = start + count;
  if (load != nullptr) load[expert] += count;
}

template <class T>
void route_backward(Device& device, const ops::RouteBackward& op) {
  const Matrix<float> probabilities = op.probabilities, grad_weights = op.grad_weights,
                      load = op.load;
  const Matrix<int32_t> choices = op.choices;
  const Matrix<T> grad_logits = op.grad_logits;
  const int experts = op.grad_logits.cols, k = op.choices.cols;
  for_each_warp(
      device, op.grad_logits.rows,
      [=, normalize = op.normalize, balance = op.balance] __device__(int64_t t, int lane) {
        const ops::RouteGradient gradient(&probabilities(t, 0), &choices(t, 0), &grad_weights(t, 0),
                                          k, normalize);
        const auto grad = [&](int e) { return gradient.of_probability(e) + balance * load(0, e); };
        float expected = 0;
        for (int e = lane; e < experts; e += 32) expected += grad(e) * probabilities(t, e);
        expected = across_warp(expected);
        for (int e = lane; e < experts; e += 32)
          grad_logits(t, e) = probabilities(t, e) * (grad(e) - expected);
      });
}

template <class T, int N>
void combine(Device& device, const ops::Combine& op) {
  const Matrix<T, N> in = op.in, out = op.out;
  const int32_t* places = op.places.data<int32_t>();
  const float* weights = op.weights.data<float>();
  for_each_pack<N>(device, op.out.rows, op.out.cols,
                   [=, k = op.in.rows / op.out.rows, accumulate = op.accumulate] __device__(
                       int64_t t, int64_t c) {
                     Floats<N> sum = accumulate ? out.load(t, c) : Floats<N>{};
#pragma unroll 4
                     for (int64_t copy = t * k; copy < (t + 1) * k; ++copy) {
                       const Floats<N> x = in.load(places != nullptr ? places[copy] : copy, c);
                       for (int i = 0; i < N; ++i)
                         sum[i] += x[i] * (weights != nullptr ? weights[copy] : 1);
                     }
                     out.store(t, c, sum);
                   });
}

template <class T, int N>
void combine_backward(Device& device, const ops::CombineBackward& op) {
  const Matrix<T, N> in = op.in, grad_out = op.grad_out, grad_in = op.grad_in;
  const int32_t* places = op.places.data<int32_t>();
  const float* weights = op.weights.data<float>();
  float* grad_weights = op.grad_weights.data<float>();
  for_each_warp(device, op.in.rows,
                [=, k = op.weights.cols, cols = op.in.cols] __device__(int64_t copy, int lane) {
                  const int64_t place = places != nullptr ? places[copy] : copy, token = copy / k;
                  float along = 0;
                  for (int64_t c = lane * N; c < cols; c += 32 * N) {
                    const Floats<N> x = in.load(place, c);
                    Floats<N> grad = grad_out.load(token, c);
                    for (int i = 0; i < N; ++i) along += grad[i] * x[i], grad[i] *= weights[copy];
                    grad_in.store(place, c, grad);
                  }
                  along = across_warp(along);
                  if (lane == 0) grad_weights[copy] = along;
                });
}

}  // namespace

void execute(Device& device, const ops::Route& op) {
  with_type(op.logits.dtype, [&]<class T>() { choose<T>(device, op); });
  sort_kernel<<<op.logits.cols, 1024, 0, device.stream()>>>(
      op.choices.data<int32_t>(), op.choices.size(), op.choices.cols, op.places.data<int32_t>(),
      op.sources.data<int32_t>(), op.groups.data<int32_t>(), op.load.data<float>());
  if (op.load) execute(device, ops::ColumnSum{op.probabilities, op.load.slice_rows(1, 1)});
}

void execute(Device& device, const ops::RouteBackward& op) {
  with_type(op.grad_logits.dtype, [&]<class T>() { route_backward<T>(device, op); });
}

void execute(Device& device, const ops::Combine& op) {
  with_packs({op.in, op.out}, [&]<class T, int N>() { combine<T, N>(device, op); });
}

void execute(Device& device, const ops::CombineBackward& op) {
  with_packs({op.in, op.grad_out, op.grad_in},
             [&]<class T, int N>() { combine_backward<T, N>(device, op); });
}

}  // namespace weft::cuda
