// Turns a problem and its plan into a Hopper GEMM's parameters, and launches it.
#include "gemm/sm90/fp4_pack.cuh"
#include "gemm/sm90/fp4_variants.cuh"
#include "gemm/sm90/maps.cuh"

namespace rf::shell {
namespace {

bool aligned(const void *data, int64_t row_bytes, int64_t batch_bytes, int alignment) {
  return ((uintptr_t)data | row_bytes | batch_bytes) % alignment == 0;
}

// `tile_aligned` says that boxes start on multiples of their height.
rafter_status describe_weights(const rf_gemm_problem &problem, int box_rows, bool tile_aligned,
                               WeightSource *source) {
  const rf_fp4_matrix &b = problem.b;
  const bool gated = rf_gemm_is_gated(&problem);
  const int block = rf_block_size(b.format);
  const auto scales_aligned = [&](int bytes) {
    return aligned(b.scales, b.scale_row_bytes, b.scale_batch_bytes, bytes);
  };
  source->scale_row = rf_scale_offset(&b, 0, 1, 0);
  source->scale_rows_32 = rf_scale_offset(&b, 0, 32, 0);
  source->scale_rows_128 = rf_scale_offset(&b, 0, 128, 0);
  source->scale_word = (int)rf_scale_offset(&b, 0, 0, 4);
  source->box_rows = box_rows;
  source->scales_end = b.scales + rf_scale_offset(&b, b.batch - 1, b.rows - 1, b.k / block);
  if (b.layout == RAFTER_SCALES_ROW_MAJOR)
    source->scale_path =
        scales_aligned(RF_FP4_STEP_K / block) ? ScalePath::kAlignedRows : ScalePath::kAnyRows;
  else if (scales_aligned(16) && tile_aligned && !gated && RF_SCALE_TILE_ROWS % box_rows == 0 &&
           b.k % (RF_SCALE_TILE_BLOCKS * block) == 0)
    source->scale_path = ScalePath::kWholeTiles;
  else
    source->scale_path = ScalePath::kTileWords;
  source->codes_by_tma = (b.code_row_bytes > 0 || b.rows == 1) &&
                         aligned(b.codes, b.code_row_bytes, b.code_batch_bytes, 16);
  if (!source->codes_by_tma) return RAFTER_OK;
  const rf_dense_matrix codes = {b.codes, RAFTER_U8, b.code_row_bytes, b.code_batch_bytes, false};
  TensorMapShape shape = matrix_shape(codes, b.batch, b.rows, b.k / 2, box_rows);
  if (gated) pair_gates_with_ups(problem, &shape);
  return make_tensor_map("b", shape, &source->code_map);
}

// NVFP4 activations are widened to BF16.
template <typename... Arguments>
rafter_status run_variant(const rf_gemm_problem &problem, const Arguments &...arguments) {
  const bool nvfp4 = problem.b.format == RAFTER_NVFP4;
  if (problem.a.dtype == RAFTER_F16)
    return nvfp4 ? Fp4Variants<RAFTER_F16, RAFTER_NVFP4>::run(arguments...)
                 : Fp4Variants<RAFTER_F16, RAFTER_MXFP4>::run(arguments...);
  return nvfp4 ? Fp4Variants<RAFTER_BF16, RAFTER_NVFP4>::run(arguments...)
               : Fp4Variants<RAFTER_BF16, RAFTER_MXFP4>::run(arguments...);
}

rafter_status launch_stream(const rf_gemm_problem &problem, const rf_gemm_plan &plan,
                            rafter_stream stream) {
  const int64_t blocks = plan.blocks / problem.batch;
  StreamParams params = {};
  params.problem = problem;
  params.stages = plan.stages;
  params.steps = (int)rf_ceil_div(problem.k, RF_FP4_STEP_K);
  params.rows_per_block = (int)(problem.n / blocks);
  params.longer_blocks = (int)(problem.n % blocks);
  RF_TRY(describe_weights(problem, (int)rf_ceil_div(problem.n, blocks), false, &params.weights));
  return run_variant(problem, params, plan, stream);
}

rafter_status launch_lean(const rf_gemm_problem &problem, const rf_gemm_plan &plan,
                          rafter_stream stream) {
  const rf_dense_matrix &out = problem.out;
  lean::Params params = {};
  params.problem = problem;
  params.layout = rf_lean_layout_of(&plan);
  if (packed_batches(problem) > 1)
    params.packed_batch_bytes = (int64_t)rf_fp4_packed_bytes(&problem, plan.tile_m) / problem.batch;
  params.token_tiles = (int)rf_ceil_div(problem.m, plan.tile_m);
  params.row_tiles = (int)rf_ceil_div(problem.n, plan.tile_n);
  params.tiles = (int)problem.batch * params.token_tiles * params.row_tiles;
  params.steps = (int)rf_ceil_div(problem.k, RF_FP4_STEP_K);
  params.splits = plan.k_splits;
  params.tail_steps = plan.tail_steps;
  params.tail_flags = tail_flags(problem, plan);
  if (params.tail_flags) params.spare_rows = (int)plan.blocks / plan.cluster - params.tiles;
  params.steps_per_rank = (params.steps - params.tail_steps) / plan.k_splits;
  params.longer_ranks = (params.steps - params.tail_steps) % plan.k_splits;
  params.paired_stores = out.dtype != RAFTER_F32 && problem.n % 2 == 0 &&
                         aligned(out.data, 2 * out.row_stride, 2 * out.batch_stride, 4);
  RF_TRY(describe_weights(problem, plan.tile_n, true, &params.weights));
  RF_TRY(launch_pack(problem, plan, stream));
  return run_variant(problem, params, plan, stream);
}

rafter_status describe_packed_tokens(const rf_gemm_problem &problem, const rf_gemm_plan &plan,
                                     Fp4Source *source) {
  const int slabs = RF_FP4_SLABS_PER_STAGE(plan.tile_m);
  const int64_t pitch = rf_fp4_packed_pitch(&problem);
  // A box of several slabs fills a stage only if it has all the tokens.
  source->box_tokens = slabs > 1 ? plan.tile_m : box_tokens_of(problem, plan);
  const rf_dense_matrix packed = {problem.workspace, RAFTER_F16, pitch, 0, false};
  TensorMapShape shape = matrix_shape(packed, 1, problem.m, RF_FP4_SLAB_K, source->box_tokens);
  shape.size[2] = pitch / RF_FP4_SLAB_K;
  shape.stride_bytes[1] = RF_FP4_ROW_BYTES;
  shape.box[2] = slabs;
  return make_tensor_map("the workspace", shape, &source->token_map);
}

rafter_status launch_grouped(const rf_gemm_problem &problem, const rf_gemm_plan &plan,
                             rafter_stream stream) {
  Params params = {};
  Fp4Source source = {};
  source.rings = rf_fp4_rings_of(&plan);
  RF_TRY(describe(problem, plan, (int)rf_ceil_div(problem.k, RF_FP4_STEP_K),
                  source.rings.bytes_per_weight_stage, &params));
  RF_TRY(describe_weights(problem, RF_SHELL_CONSUMER_ROWS, true, &source.weights));
  RF_TRY(describe_packed_tokens(problem, plan, &source));
  RF_TRY(launch_pack(problem, plan, stream));
  return run_variant(problem, params, source, plan, stream);
}

} // namespace
} // namespace rf::shell

rafter_status rf_gemm_sm90_launch(const rf_gemm_problem *problem, const rf_gemm_plan *plan,
                                  rafter_stream stream) {
  using namespace rf::shell;
  if (problem->groups.grouped) return launch_grouped(*problem, *plan, stream);
  return plan->pack_activations ? launch_lean(*problem, *plan, stream)
                                : launch_stream(*problem, *plan, stream);
}
