/* Makes a layer: first its tensors' shapes, then their memory and values. */
#include "lab/workloads/moe.h"

#include <math.h>
#include <string.h>

#include "core/tensor.h"
#include "lab/data/memory.h"
#include "lab/data/random.h"

enum { ROW_GAP = 8 };

static const rafter_routing routings[] = {
    [RF_ROUTER_MIXTRAL] = {.renormalize = 1},
    [RF_ROUTER_OLMOE] = {.renormalize = 0},
    [RF_ROUTER_DEEPSEEK_V3] = {.score = RAFTER_SCORE_SIGMOID,
                               .renormalize = 1,
                               .routed_scale = 2.5F},
    [RF_ROUTER_NEMOTRON] = {.score = RAFTER_SCORE_SIGMOID, .renormalize = 1, .routed_scale = 5},
    [RF_ROUTER_GPT_OSS] = {.renormalize = 1},
    [RF_ROUTER_LLAMA4] = {.score = RAFTER_SCORE_SIGMOID},
    [RF_ROUTER_GEMMA4] = {.renormalize = 1},
};

/* [first, second, last], without the sizes at the front that are zero. */
static rafter_tensor outline(rafter_device device, int dtype, int64_t first, int64_t second,
                             int64_t last) {
  const int64_t shape[] = {first, second, last};
  const int rank = first ? 3 : second ? 2 : 1;
  return rafter_tensor_contiguous(NULL, dtype, device, rank, shape + 3 - rank);
}

static rafter_tensor outline_tokens(rafter_device device, const rf_moe_spec *spec, int dtype,
                                    int64_t columns) {
  rafter_tensor tensor = outline(device, dtype, 0, 1, columns + (spec->padded ? ROW_GAP : 0));
  tensor.shape[0] = spec->tokens;
  tensor.shape[1] = columns;
  return tensor;
}

/* `values` is the weights as a dense tensor. */
static rafter_tensor outline_weights(const rf_moe_spec *spec, rafter_tensor values,
                                     rafter_quantization *q) {
  const rafter_device device = values.device;
  const int64_t experts = values.rank == 3 ? values.shape[0] : 0;
  const int64_t n = rf_size(&values, 2), k = rf_size(&values, 1);
  *q = (rafter_quantization){RAFTER_ARGS(rafter_quantization), .format = RAFTER_FP8};
  switch (spec->format) {
  case RF_EXPERTS_DENSE:
    if (!spec->transposed) return values;
    values.strides[experts ? 1 : 0] = 1;
    values.strides[experts ? 2 : 1] = n;
    return values;
  case RF_EXPERTS_FP8_BLOCKS:
    q->block_scales = outline(device, RAFTER_F32, experts, rf_ceil_div(n, RF_FP8_BLOCK),
                              rf_ceil_div(k, RF_FP8_BLOCK));
    break;
  case RF_EXPERTS_FP8_ROWS: q->global_scale = outline(device, RAFTER_F32, 0, experts, n); break;
  case RF_EXPERTS_NVFP4:
    q->format = RAFTER_NVFP4;
    q->block_scales = outline(device, RAFTER_F8_E4M3, experts, n, k / 16);
    q->global_scale = outline(device, RAFTER_F32, 0, experts, 2);
    break;
  case RF_EXPERTS_MXFP4:
    q->format = RAFTER_MXFP4;
    q->block_scales = outline(device, RAFTER_F8_E8M0, experts, n, k / 32);
  }
  values.dtype = q->format == RAFTER_FP8 ? RAFTER_F8_E4M3 : RAFTER_F4_E2M1;
  values.quantization = q;
  return values;
}

static rafter_expert_weights outline_mlp(const rf_moe_spec *spec, const rafter_tensor *x,
                                         int experts, int64_t width, rafter_quantization *q) {
  const bool gated = spec->activation != RAFTER_RELU2;
  const int64_t rows = gated ? 2 * width : width;
  rafter_expert_weights mlp = {
      RAFTER_ARGS(rafter_expert_weights),
      .gate_up =
          outline_weights(spec, outline(x->device, x->dtype, experts, rows, spec->hidden), &q[0]),
      .down =
          outline_weights(spec, outline(x->device, x->dtype, experts, spec->hidden, width), &q[1]),
      .activation = spec->activation, .interleaved = gated && spec->interleaved};
  if (!spec->biases) return mlp;
  mlp.gate_up_bias = outline(x->device, x->dtype, 0, experts, rows);
  mlp.down_bias = outline(x->device, RAFTER_F32, 0, experts, spec->hidden);
  return mlp;
}

static void outline_router(const rf_moe_spec *spec, rf_moe_layer *layer) {
  rafter_moe_args *args = &layer->args;
  const rafter_device device = args->x.device;
  const rafter_tensor vector = outline(device, RAFTER_F32, 0, 0, spec->experts);
  args->router = outline(device, spec->fp32_router ? RAFTER_F32 : args->x.dtype, 0, spec->experts,
                         spec->router_width ? spec->router_width : spec->hidden);
  if (spec->router_width)
    args->router_input = outline_tokens(device, spec, args->x.dtype, spec->router_width);
  if (spec->router == RF_ROUTER_GPT_OSS || spec->load != RF_LOAD_UNIFORM)
    args->router_bias = vector;

  rafter_routing *routing = &layer->routing;
  *routing = routings[spec->router];
  routing->struct_size = sizeof *routing;
  routing->top_k = spec->top_k;
  if (routing->routed_scale != 0) routing->selection_bias = vector;
  if (spec->router == RF_ROUTER_GEMMA4) routing->expert_scales = vector;
  if (spec->router == RF_ROUTER_DEEPSEEK_V3 && spec->experts % 8 == 0 && spec->experts >= 16 &&
      2 * spec->top_k <= spec->experts) {
    routing->groups = 8;
    routing->top_groups = 4;
  }
  args->routing = routing;
}

void rf_moe_outline(rafter_device device, const rf_moe_spec *spec, rf_moe_layer *layer) {
  const rafter_tensor x =
      outline_tokens(device, spec, spec->dtype ? spec->dtype : RAFTER_BF16, spec->hidden);
  *layer = (rf_moe_layer){
      .args = {RAFTER_ARGS(rafter_moe_args), .x = x, .experts = &layer->experts, .out = x,
               .ids = outline_tokens(device, spec, spec->given_ids ? spec->given_ids : RAFTER_I32,
                                     spec->top_k),
               .weights = outline_tokens(
                   device, spec, spec->given_ids == RAFTER_I64 ? x.dtype : RAFTER_F32, spec->top_k),
               .flags = spec->router == RF_ROUTER_LLAMA4 ? RAFTER_MOE_WEIGHT_ON_INPUT : 0}};
  layer->experts =
      outline_mlp(spec, &x, spec->experts, spec->intermediate, &layer->quantizations[0]);
  if (!spec->given_ids) outline_router(spec, layer);
  if (!spec->shared) return;
  layer->shared = outline_mlp(spec, &x, 0, spec->shared, &layer->quantizations[2]);
  layer->args.shared = &layer->shared;
  if (spec->shared_gate) layer->args.shared_gate = outline(device, x.dtype, 0, 1, spec->hidden);
}

typedef struct maker {
  const rf_rig *rig;
  rf_random random;
} maker;

static rafter_status make_normal(maker *m, const char *name, rafter_tensor *tensor,
                                 double deviation) {
  if (!rf_present(tensor)) return RAFTER_OK;
  RF_TRY(rf_arena_place(m->rig->memory, name, tensor));
  return rf_fill_normal(tensor, rf_random_next(&m->random), (float)deviation);
}

static rafter_status make_bytes(maker *m, const char *name, rafter_tensor *tensor, int low,
                                int high) {
  RF_TRY(rf_arena_place(m->rig->memory, name, tensor));
  return rf_fill_bytes(tensor, rf_random_next(&m->random), low, high);
}

/* FP32 values from a half to one and a half times `mean`. */
static rafter_status make_scales(maker *m, rafter_tensor *tensor, double mean) {
  if (!rf_present(tensor)) return RAFTER_OK;
  rafter_tensor drawn = *tensor;
  RF_TRY(rf_arena_place(m->rig->host, "scales", &drawn));
  for (int64_t i = 0, count = rf_element_count(&drawn); i < count; i++)
    ((float *)drawn.data)[i] =
        (float)(mean * (double)rf_random_between(&m->random, 512, 1536) / 1024);
  return rf_arena_copy(m->rig->memory, "scales", &drawn, tensor);
}

/* The deviation that keeps a product's outputs as large as its inputs. */
static double neutral_deviation(const rafter_tensor *weights) {
  return 1 / sqrt((double)rf_size(weights, 1));
}

static rafter_status make_weights(maker *m, const char *name, rafter_tensor *weights,
                                  rafter_quantization *q) {
  const double deviation = neutral_deviation(weights);
  if (!weights->quantization) return make_normal(m, name, weights, deviation);
  if (q->format == RAFTER_FP8) {
    const double code_deviation = 64;
    RF_TRY(make_scales(m, &q->block_scales, deviation / code_deviation));
    RF_TRY(make_scales(m, &q->global_scale, deviation / code_deviation));
    return make_normal(m, name, weights, code_deviation);
  }
  const double scale = deviation / 2.9; /* Uniform codes have this deviation. */
  RF_TRY(make_bytes(m, name, weights, 0, 255));
  RF_TRY(make_scales(m, &q->global_scale, scale));
  if (q->format == RAFTER_NVFP4) /* From 0.25 to 1.875. */
    return make_bytes(m, "block scales", &q->block_scales, 0x28, 0x3F);
  return make_bytes(m, "block scales", &q->block_scales, 126 + ilogb(scale), 128 + ilogb(scale));
}

static rafter_status make_mlp(maker *m, rafter_expert_weights *mlp, rafter_quantization *q) {
  RF_TRY(make_weights(m, "gate_up", &mlp->gate_up, &q[0]));
  RF_TRY(make_weights(m, "down", &mlp->down, &q[1]));
  /* Large enough for the clamps to act. */
  RF_TRY(make_normal(m, "gate_up_bias", &mlp->gate_up_bias,
                     mlp->activation == RAFTER_CLAMPED_SWIGLU ? 4 : 0.5));
  return make_normal(m, "down_bias", &mlp->down_bias, 0.5);
}

rafter_status rf_moe_fill_load(const rf_rig *rig, const rf_moe_spec *spec,
                               const rafter_tensor *bias) {
  float row[RAFTER_MAX_EXPERTS];
  for (int64_t set = 0; set < rf_size(bias, 2); set++) {
    for (int rank = 0; rank < spec->experts; rank++)
      row[(rank + set * spec->top_k) % spec->experts] = spec->load == RF_LOAD_SKEWED
                                                            ? -0.5F * logf((float)rank + 1)
                                                        : rank < spec->top_k ? 0
                                                                             : -30;
    RF_TRY(rf_copy(rig->device, (float *)bias->data + set * spec->experts, rf_host, row,
                   (size_t)spec->experts * sizeof *row));
  }
  return RAFTER_OK;
}

static rafter_status make_router(maker *m, const rf_moe_spec *spec, rf_moe_layer *layer) {
  rafter_moe_args *args = &layer->args;
  RF_TRY(make_normal(m, "router", &args->router, neutral_deviation(&args->router)));
  RF_TRY(make_normal(m, "router_input", &args->router_input, 1));
  RF_TRY(make_normal(m, "router_bias", &args->router_bias, 0.1));
  if (spec->load != RF_LOAD_UNIFORM) RF_TRY(rf_moe_fill_load(m->rig, spec, &args->router_bias));
  RF_TRY(make_normal(m, "selection_bias", &layer->routing.selection_bias, 0.01));
  RF_TRY(make_scales(m, &layer->routing.expert_scales, 1));
  RF_TRY(rf_arena_place(m->rig->memory, "ids", &args->ids));
  return rf_arena_place(m->rig->memory, "weights", &args->weights);
}

static rafter_status draw_choices(maker *m, const rf_moe_spec *spec, rafter_moe_args *args) {
  rafter_tensor ids = args->ids;
  RF_TRY(rf_arena_place(m->rig->host, "ids", &ids));
  const rf_dense_matrix matrix = {
      .data = ids.data, .dtype = ids.dtype, .row_stride = ids.strides[0]};
  for (int token = 0; token < spec->tokens; token++)
    for (int slot = 0; slot < spec->top_k; slot++)
      rf_store_expert(&matrix, token, slot, (int)rf_random_between(&m->random, -1, spec->experts));
  RF_TRY(rf_arena_copy(m->rig->memory, "ids", &ids, &args->ids));
  return make_normal(m, "weights", &args->weights, 0.5);
}

rafter_status rf_moe_make(const rf_rig *rig, const rf_moe_spec *spec, uint64_t seed,
                          rf_moe_layer *layer) {
  rafter_moe_args *args = &layer->args;
  maker m = {rig, {.seed = seed}};
  rf_moe_outline(rig->device, spec, layer);
  args->backend = rig->backend;
  RF_TRY(rf_moe_size_workspace(rig->context, args, &args->workspace_size));
  RF_TRY(rf_arena_take(rig->memory, "the workspace", args->workspace_size, &args->workspace));
  RF_TRY(rf_arena_place(rig->memory, "out", &args->out));
  RF_TRY(make_normal(&m, "x", &args->x, 1));
  RF_TRY(make_mlp(&m, &layer->experts, &layer->quantizations[0]));
  if (args->shared) RF_TRY(make_mlp(&m, &layer->shared, &layer->quantizations[2]));
  RF_TRY(make_normal(&m, "shared_gate", &args->shared_gate, neutral_deviation(&args->x)));
  return spec->given_ids ? draw_choices(&m, spec, args) : make_router(&m, spec, layer);
}

rafter_experts_args rf_experts_args_of(const rafter_moe_args *args) {
  return (rafter_experts_args){RAFTER_ARGS(rafter_experts_args),
                               .x = args->x,
                               .ids = args->ids,
                               .weights = args->weights,
                               .experts = args->experts,
                               .shared = args->shared,
                               .shared_gate = args->shared_gate,
                               .out = args->out,
                               .workspace = args->workspace,
                               .workspace_size = args->workspace_size,
                               .flags = args->flags,
                               .backend = args->backend,
                               .preactivations = args->preactivations,
                               .shared_preactivations = args->shared_preactivations};
}

rafter_status rf_moe_size_workspace(const rafter_context *context, const rafter_moe_args *args,
                                    size_t *size) {
  if (rf_present(&args->router)) return rafter_moe_workspace_size(context, args, size);
  const rafter_experts_args experts = rf_experts_args_of(args);
  return rafter_experts_workspace_size(context, &experts, size);
}

rafter_status rf_moe_read_call(const rafter_context *context, const rafter_moe_args *args,
                               bool need_data, rf_moe_problem *problem) {
  if (rf_present(&args->router)) return rf_moe_read_args(context, args, need_data, problem);
  const rafter_experts_args experts = rf_experts_args_of(args);
  return rf_experts_read_args(context, &experts, need_data, problem);
}

rafter_status rf_moe_call(const rafter_context *context, const rafter_moe_args *args,
                          rafter_stream stream) {
  if (rf_present(&args->router)) return rafter_moe(context, args, stream);
  const rafter_experts_args experts = rf_experts_args_of(args);
  return rafter_experts(context, &experts, stream);
}

rf_moe_step *rf_moe_find_step(rf_moe_plan *plan, const char *name) {
  for (int i = 0; i < plan->step_count; i++)
    if (strcmp(plan->steps[i].name, name) == 0) return &plan->steps[i];
  return NULL;
}
