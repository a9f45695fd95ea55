// The gradients between an MLP's two products. A block takes one slot, so the sum that is its
// weight's gradient needs no atomics.
#include "device/chain.cuh"
#include "device/vector.cuh"
#include "moe/backward/derivative.h"
#include "moe/backward/kernels.h"
#include "moe/backward/sums.cuh"

namespace rf {
namespace {

constexpr int kMostThreads = 512;

template <rafter_dtype kType>
__device__ Vector<kType> *row_of(const rf_dense_matrix &matrix, int64_t row) {
  return Vector<kType>::address(matrix.data, row * matrix.row_stride);
}

// The block's slot.
struct Slot {
  const rf_slots &slots;
  const int token, choice, row;
  float weight;

  __device__ explicit Slot(const rf_slots &s)
      : slots(s), token((int)blockIdx.x / s.top_k), choice((int)blockIdx.x % s.top_k),
        row(s.rows ? s.rows[blockIdx.x] : (int)blockIdx.x),
        weight(element_or(s.weights, token, choice, 1)) {
    if (s.weights_are_logits) weight = rf_times_sigmoid(1, weight);
  }

  __device__ void store_gradient(float d_weight) const {
    if (slots.weights_are_logits) d_weight *= weight * (1 - weight);
    if (threadIdx.x == 0) store_if_present(slots.d_weights, token, choice, d_weight);
  }
};

// This thread's share of d_out . down_bias.
template <rafter_dtype kType>
__device__ float dot_with_bias(const rf_activation_gradient &g, const Slot &slot) {
  const rf_dense_matrix &bias = g.down_bias, &ids = g.slots.ids;
  const int expert =
      ids.dtype ? rf_expert_at(&ids, RAFTER_MAX_EXPERTS, slot.token, slot.choice) : 0;
  float sum = 0;
#pragma unroll 4
  for (int i = (int)threadIdx.x; i < g.hidden; i += (int)blockDim.x)
    sum += load_float(g.d_out.data, slot.token * g.d_out.row_stride + i, kType) *
           load_float(bias.data, expert * bias.batch_stride + i, bias.dtype);
  return sum;
}

// Eight columns of the middle. Returns their share of the weight's gradient.
template <rafter_dtype kType, rf_activation kActivation>
__device__ float differentiate(const Vector<kType> *kept, Vector<kType> *middle, Vector<kType> *to,
                               int index, int vectors, float weight, bool interleaved) {
  constexpr bool kGated = kActivation != RF_ACTIVATION_RELU2;
  const Vector<kType> d_middle = middle[index];
  const Vector<kType> given[2] = {kept[index << kGated], kept[(index << kGated) + kGated]};
  float values[kVectorSize], d_gates[kVectorSize], d_ups[kVectorSize], d_pairs[2][kVectorSize];
  float d_weight = 0;
#pragma unroll
  for (int i = 0; i < kVectorSize; i++) {
    const Vector<kType> &pairs = given[i / 4];
    const rf_activated at = rf_differentiate(kActivation, pairs[i % 4 * 2],
                                             kGated ? pairs[i % 4 * 2 + 1] : given[0][i]);
    d_weight += d_middle[i] * at.value;
    values[i] = weight * at.value;
    d_pairs[i / 4][i % 4 * 2] = d_gates[i] = weight * d_middle[i] * at.by_gate;
    d_pairs[i / 4][i % 4 * 2 + 1] = d_ups[i] = weight * d_middle[i] * at.by_up;
  }
  middle[index] = Vector<kType>::of(values);
  if (!kGated) {
    to[index] = Vector<kType>::of(d_ups);
  } else if (interleaved) {
    to[2 * index] = Vector<kType>::of(d_pairs[0]);
    to[2 * index + 1] = Vector<kType>::of(d_pairs[1]);
  } else {
    to[index] = Vector<kType>::of(d_gates);
    to[vectors + index] = Vector<kType>::of(d_ups);
  }
  return d_weight;
}

template <rafter_dtype kType, rf_activation kActivation>
__global__ void __launch_bounds__(kMostThreads, 2)
    activation_gradient_kernel(const __grid_constant__ rf_activation_gradient g,
                               const bool through_shared) {
  extern __shared__ uint4 shared_row[];
  await_turn();
  const Slot slot(g.slots);
  if (slot.row < 0) return slot.store_gradient(0);
  if (g.row_weights && threadIdx.x == 0) g.row_weights[slot.row] = slot.weight;
  const int vectors = (int)(g.width / kVectorSize);
  Vector<kType> *const result = row_of<kType>(g.d_preactivations, slot.row);
  Vector<kType> *const to = through_shared ? reinterpret_cast<Vector<kType> *>(shared_row) : result;
  float d_weight = g.down_bias.dtype ? dot_with_bias<kType>(g, slot) : 0;
#pragma unroll 1
  for (int i = (int)threadIdx.x; i < vectors; i += (int)blockDim.x)
    d_weight += differentiate<kType, kActivation>(row_of<kType>(g.preactivations, slot.row),
                                                  row_of<kType>(g.middle, slot.row), to, i, vectors,
                                                  slot.weight, g.interleaved);
  slot.store_gradient(sum_over_block(d_weight));
  if (!through_shared) return;
  for (int i = (int)threadIdx.x; i < 2 * vectors; i += (int)blockDim.x)
    reinterpret_cast<uint4 *>(result)[i] = shared_row[i];
}

template <rafter_dtype kType>
__global__ void __launch_bounds__(kMostThreads)
    input_weight_gradient_kernel(const __grid_constant__ rf_input_weight_gradient g) {
  await_turn();
  const Slot slot(g.slots);
  if (slot.row < 0) return slot.store_gradient(0);
  float d_weight = 0;
  for (int i = (int)threadIdx.x; i < g.hidden / kVectorSize; i += (int)blockDim.x) {
    const Vector<kType> x = row_of<kType>(g.x, slot.token)[i];
    const Vector<kType> d_input = row_of<kType>(g.d_input, slot.row)[i];
#pragma unroll
    for (int j = 0; j < kVectorSize; j++) d_weight += x[j] * d_input[j];
  }
  slot.store_gradient(sum_over_block(d_weight));
  Vector<kType> *const row = row_of<kType>(g.d_preactivations, slot.row);
  for (int i = (int)threadIdx.x; i < g.columns / kVectorSize; i += (int)blockDim.x) {
    const Vector<kType> given = row[i];
    float values[kVectorSize];
#pragma unroll
    for (int j = 0; j < kVectorSize; j++) values[j] = slot.weight * given[j];
    row[i] = Vector<kType>::of(values);
  }
}

// As many threads as share a row's vectors evenly.
Launch block_for_each(const rf_slots &slots, int64_t columns, bool overlap, int shared_bytes = 0) {
  const int64_t vectors = columns / kVectorSize, rounds = rf_ceil_div(vectors, kMostThreads);
  const int threads = (int)rf_round_up(rf_ceil_div(vectors, rounds), kWarpSize);
  return chained(slots.tokens * slots.top_k, threads, overlap, shared_bytes);
}

template <rafter_dtype kType, rf_activation kActivation = RF_ACTIVATION_RELU2>
rafter_status launch_activation(const rf_activation_gradient &g, bool overlap,
                                rafter_stream stream) {
  if constexpr (kActivation < RF_ACTIVATION_CLAMPED_SWIGLU)
    if (g.activation != kActivation)
      return launch_activation<kType, (rf_activation)(kActivation + 1)>(g, overlap, stream);
  const bool through_shared = g.d_preactivations.data == g.preactivations.data &&
                              rf_changes_order(kActivation, g.interleaved);
  return launch<activation_gradient_kernel<kType, kActivation>>(
      "the activation's gradient",
      block_for_each(g.slots, g.width, overlap, through_shared ? 4 * (int)g.width : 0), stream, g,
      through_shared);
}

} // namespace
} // namespace rf

rafter_status rf_activation_gradient_launch(const rf_activation_gradient *gradient, bool overlap,
                                            rafter_stream stream) {
  return gradient->middle.dtype == RAFTER_F16
             ? rf::launch_activation<RAFTER_F16>(*gradient, overlap, stream)
             : rf::launch_activation<RAFTER_BF16>(*gradient, overlap, stream);
}

rafter_status rf_input_weight_gradient_launch(const rf_input_weight_gradient *gradient,
                                              bool overlap, rafter_stream stream) {
  using namespace rf;
  const char *const name = "the weights' gradient";
  const Launch shape = block_for_each(gradient->slots, gradient->hidden, overlap);
  return gradient->x.dtype == RAFTER_F16
             ? launch<input_weight_gradient_kernel<RAFTER_F16>>(name, shape, stream, *gradient)
             : launch<input_weight_gradient_kernel<RAFTER_BF16>>(name, shape, stream, *gradient);
}
