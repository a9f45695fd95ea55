// The router's gradient. A warp takes a token: first with a lane for each slot, then with one for
// each expert.
#include "device/chain.cuh"
#include "gemm/activation.h"
#include "moe/backward/kernels.h"
#include "moe/backward/sums.cuh"

namespace rf {
namespace {

constexpr int kBlockTokens = 4;

// Turns one token's logits into scores.
class Scores {
  const rf_route_problem &route;
  const int64_t token;
  float largest = -INFINITY, sum = 0;

  __device__ float logit(int expert) const { return element_or(route.logits, token, expert, 0); }

public:
  __device__ Scores(const rf_route_problem &r, int64_t of_token) : route(r), token(of_token) {
    if (route.score == RAFTER_SCORE_SIGMOID) return;
    for (int e = lane_index(); e < route.experts; e += kWarpSize)
      largest = fmaxf(largest, logit(e));
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
    for (int e = lane_index(); e < route.experts; e += kWarpSize) sum += expf(logit(e) - largest);
    sum = sum_over_warp(sum);
  }

  __device__ float of(int expert) const {
    if (route.score == RAFTER_SCORE_SIGMOID) return __fdividef(1, 1 + expf(-logit(expert)));
    return __fdividef(expf(logit(expert) - largest), sum);
  }
};

__global__ void __launch_bounds__(kBlockTokens *kWarpSize)
    route_gradient_kernel(const __grid_constant__ rf_route_gradient g) {
  const rf_route_problem &route = g.route;
  const int64_t token = (int64_t)blockIdx.x * kBlockTokens + warp_index();
  await_turn();
  if (token >= route.tokens) return;
  const Scores scores(route, token);

  const int slot = lane_index();
  const int id = slot < route.top_k ? rf_expert_at(&route.ids, route.experts, token, slot) : -1;
  float score = 0, d_weight = 0, d_share = 0;
  if (id >= 0) {
    score = scores.of(id);
    d_weight = route.routed_scale * (element_or(g.d_weights, token, slot, 0) +
                                     element_or(g.more_d_weights, token, slot, 0));
    d_share = d_weight * element_or(route.expert_scales, 0, id, 1);
  }
  // An exact division, so that a lone score's share is 1 and its gradient 0.
  const float share =
      route.renormalize ? score / (sum_over_warp(score) + RF_LEAST_SCORE_SUM) : score;
  const float mean = sum_over_warp(share * d_share);
  // The gradient of the score's logarithm. Renormalised, these add up to zero, and so the softmax's
  // denominator gets none.
  const float d_log_score = share * (d_share - (route.renormalize ? mean : 0));
  const bool sigmoid = route.score == RAFTER_SCORE_SIGMOID;
  const float d_own_logit = sigmoid ? d_log_score * (1 - score) : d_log_score;
  const float d_own_scale = d_weight * share;

  for (int first = 0; first < route.experts; first += kWarpSize) {
    const int expert = first + lane_index();
    float d_logit = 0, d_scale = 0;
    for (int j = 0; j < route.top_k; j++) {
      const bool chosen = __shfl_sync(~0u, id, j) == expert;
      const float to_logit = __shfl_sync(~0u, d_own_logit, j);
      const float to_scale = __shfl_sync(~0u, d_own_scale, j);
      d_logit += chosen ? to_logit : 0;
      d_scale += chosen ? to_scale : 0;
    }
    if (expert >= route.experts) break;
    if (!sigmoid && !route.renormalize) d_logit -= scores.of(expert) * mean;
    store_if_present(g.d_logits, token, expert,
                     d_logit + element_or(g.more_d_logits, token, expert, 0));
    store_if_present(g.d_scales, token, expert, d_scale);
  }
}

} // namespace
} // namespace rf

rafter_status rf_route_gradient_launch(const rf_route_gradient *gradient, bool overlap,
                                       rafter_stream stream) {
  using namespace rf;
  const int64_t blocks = rf_ceil_div(gradient->route.tokens, kBlockTokens);
  return launch<route_gradient_kernel>("the router's gradient",
                                       chained(blocks, kBlockTokens * kWarpSize, overlap), stream,
                                       *gradient);
}
