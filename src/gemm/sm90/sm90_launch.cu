// Turns a problem and its plan into the shell's parameters and the dense operands' tensor maps.
#include "gemm/sm90/dense_variants.cuh"
#include "gemm/sm90/maps.cuh"

namespace rf::shell {
namespace {

TensorMapShape operand_shape(const rf_gemm_problem &problem, const rf_dense_matrix &matrix,
                             int64_t rows, int box_rows) {
  TensorMapShape shape = matrix.k_strided
                             ? matrix_shape(matrix, problem.batch, problem.k, rows, RF_DENSE_SLAB)
                             : matrix_shape(matrix, problem.batch, rows, problem.k, box_rows);
  // An H100's memory streams two steps of a row faster than one.
  shape.promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  return shape;
}

rafter_status describe_operands(const rf_gemm_problem &problem, const rf_gemm_plan &plan,
                                DenseSource *source) {
  source->box_tokens = box_tokens_of(problem, plan);
  source->box_rows = problem.b_dense.k_strided
                         ? RF_DENSE_SLAB
                         : plan.tile_n >> rf_shell_shares_weights(&problem, &plan);
  if (problem.k == 0) return RAFTER_OK;
  TensorMapShape weights = operand_shape(problem, problem.b_dense, problem.n, source->box_rows);
  if (rf_gemm_is_gated(&problem)) pair_gates_with_ups(problem, &weights);
  RF_TRY(make_tensor_map("b", weights, &source->weight_map));
  if (problem.groups.sources) return RAFTER_OK;
  return make_tensor_map("a", operand_shape(problem, problem.a, problem.m, source->box_tokens),
                         &source->token_map);
}

} // namespace

rafter_status describe(const rf_gemm_problem &given, const rf_gemm_plan &plan, int steps,
                       int stage_bytes, Params *params) {
  rf_gemm_problem &problem = params->problem = given;
  if (problem.groups.grouped) // Groups share one matrix of tokens and one of outputs.
    problem.a.batch_stride = problem.a_scale.batch_stride = problem.a_blocks.batch_stride =
        problem.out.batch_stride = 0;
  params->layout = rf_shell_layout_of(&problem, &plan, stage_bytes);
  params->tile_tokens = plan.tile_m;
  // Unswapped, two consumers are kept equally busy by a multiple of 128.
  params->token_unit = plan.swap_ab ? RF_SHELL_TOKEN_UNIT : plan.tile_m % 128 ? 64 : 128;
  params->tile_rows = plan.tile_n;
  params->consumers = rf_shell_consumers(&plan);
  params->stages = plan.stages;
  params->paired = rf_shell_is_paired(&plan);
  params->shares_tokens = rf_shell_shares_tokens(&problem, &plan);
  params->shares_weights = rf_shell_shares_weights(&problem, &plan);
  const int cluster_tokens = plan.tile_m << params->shares_weights;
  params->token_tiles = (int)rf_ceil_div(problem.m, cluster_tokens);
  params->row_tiles = (int)rf_ceil_div(problem.n, plan.tile_n << params->shares_tokens);
  // A band's tokens stay in L2, which has less room while light groups stream through it.
  params->band_shift = cluster_tokens > RF_SHELL_WIDE_TOKENS || problem.groups.tickets ? 2 : 3;
  // A pair's blocks keep in step only through tiles that are longer than their stages.
  if (plan.k_splits == 1 && !(params->paired && steps <= plan.stages))
    params->tickets = problem.groups.tickets;
  // Mixed tiles are uneven, so only drawing them keeps the blocks equally busy.
  params->light_rows = problem.groups.tickets ? RF_SHELL_LIGHT_ROWS : INT32_MAX;
  params->gathers = problem.groups.sources;
  params->steps = steps;
  params->splits = plan.k_splits;
  params->out_columns = (int)rf_gemm_out_columns(&problem);
  params->token_scales = scales_each_token(problem.a_scale) || problem.groups.row_scales;
  // TMA stores the whole of a row's last 16 bytes, even where the map ends within them.
  params->out_aligned = rf_dense_is_aligned(&problem.out) && params->out_columns % 8 == 0;
  if (params->out_aligned) params->usual_dtype = problem.out.dtype;
  if (!params->out_aligned || problem.out.dtype == RAFTER_F32) return RAFTER_OK;
  TensorMapShape out = matrix_shape(problem.out, problem.batch, problem.m, params->out_columns,
                                    plan.swap_ab ? RF_SHELL_BOX_TOKENS : RF_SHELL_TOKEN_UNIT);
  if (rf_gemm_is_gated(&problem)) {
    out.box[0] /= 2;
    out.swizzle = CU_TENSOR_MAP_SWIZZLE_64B;
  }
  return make_tensor_map("out", out, &params->out_map);
}

} // namespace rf::shell

rafter_status rf_gemm_sm90_dense_launch(const rf_gemm_problem *problem, const rf_gemm_plan *plan,
                                        rafter_stream stream) {
  using namespace rf::shell;
  DenseCall call = {{}, {}, *plan, stream};
  RF_TRY(describe(*problem, *plan, (int)rf_dense_steps(problem),
                  rf_dense_stage_bytes(problem, plan), &call.params));
  RF_TRY(describe_operands(call.params.problem, *plan, &call.source));
  if (rf_gemm_is_fp8(problem)) return run_e4m3(call);
  return problem->a.dtype == RAFTER_F16 ? run_f16(call) : run_bf16(call);
}
