/* Makes a backward case, and runs it with each of its plans. */
#include "lab/workloads/attention_backward.h"

#include "core/tensor.h"
#include "lab/data/memory.h"
#include "lab/data/random.h"
#include "lab/data/sample.h"

static rafter_status place_like(const rf_rig *rig, const char *name, const rafter_tensor *like,
                                rafter_tensor *tensor) {
  *tensor = *like;
  return rf_present(like) ? rf_arena_place(rig->memory, name, tensor) : RAFTER_OK;
}

static rafter_status make_d_out(const rf_rig *rig, rf_d_out_layout layout, const rafter_tensor *out,
                                uint64_t seed, rafter_tensor *d_out) {
  const int last = out->rank == 4 ? 3 : 2;
  *d_out = *out;
  if (layout != RF_D_OUT_LIKE_OUT) {
    d_out->shape[last] += layout == RF_D_OUT_UNALIGNED;
    *d_out = rafter_tensor_contiguous(NULL, (rafter_dtype)out->dtype, out->device, out->rank,
                                      d_out->shape);
  }
  if (layout == RF_D_OUT_TRANSPOSED) {
    d_out->strides[last] = rf_size(out, 2);
    d_out->strides[last - 1] = 1;
  }
  if (layout == RF_D_OUT_FAR)
    d_out->strides[last - 2] = rf_round_up((INT64_C(9) << 28) / rf_size(out, 3), 8);
  for (int d = 0; d <= last && layout == RF_D_OUT_BROADCAST; d++) d_out->strides[d] = 0;
  RF_TRY(rf_arena_place(rig->memory, "d_out", d_out));
  if (layout == RF_D_OUT_UNALIGNED) *d_out = rf_slice(d_out, last, 1, out->shape[last]);
  return layout == RF_D_OUT_BROADCAST ? rf_fill_constant(d_out, 1) : rf_fill_normal(d_out, seed, 1);
}

static void drop_ends(rafter_attention_args *forward) {
  rafter_tensor *const lists[] = {&forward->cu_seqlens_q, &forward->cu_seqlens_k,
                                  &forward->kv_lens};
  for (int i = 0; i < RF_COUNT(lists); i++)
    if (rf_present(lists[i])) *lists[i] = rf_slice(lists[i], 0, 1, lists[i]->shape[0] - 2);
}

rafter_status rf_backward_make(const rf_rig *rig, const rf_backward_spec *spec, uint64_t seed,
                               rf_backward_call *call) {
  rafter_attention_args *forward = &call->forward;
  rf_attention_spec with_lse = spec->forward;
  with_lse.lse = true;
  RF_TRY(rf_attention_make(rig, &with_lse, seed, forward));
  if (spec->drops_ends) drop_ends(forward);
  RF_TRY(rf_attention_add_workspace(rig, forward));
  RF_TRY(rafter_attention(rig->context, forward, NULL));

  rafter_attention_backward_args *args = &call->args;
  *args = (rafter_attention_backward_args){
      RAFTER_ARGS(rafter_attention_backward_args), .forward = forward, .backend = rig->backend,
      .flags = spec->deterministic ? RAFTER_ATTENTION_BACKWARD_DETERMINISTIC : 0};
  RF_TRY(make_d_out(rig, spec->d_out, &forward->out, ~seed, &args->d_out));
  if (spec->d_lse) {
    RF_TRY(place_like(rig, "d_lse", &forward->lse, &args->d_lse));
    RF_TRY(rf_fill_normal(&args->d_lse, ~seed + 1, 1));
  }
  RF_TRY(place_like(rig, "dq", &forward->q, &args->dq));
  RF_TRY(place_like(rig, "dk", &forward->k, &args->dk));
  RF_TRY(place_like(rig, "dv", &forward->v, &args->dv));
  RF_TRY(place_like(rig, "d_sinks", &forward->sinks, &args->d_sinks));
  RF_TRY(rafter_attention_backward_workspace_size(rig->context, args, &args->workspace_size));
  return rf_arena_take(rig->memory, "workspace", args->workspace_size, &args->workspace);
}

rafter_status rf_backward_run_afresh(const rf_rig *rig, const rf_backward_call *call,
                                     const rf_backward_plan *plan) {
  const rafter_attention_backward_args *args = &call->args;
  const rafter_tensor *const outputs[] = {&args->dq, &args->dk, &args->dv, &args->d_sinks};
  for (int i = 0; i < RF_COUNT(outputs); i++) RF_TRY(rf_poison(outputs[i]));
  RF_TRY(rf_set_bytes(rig->device, args->workspace, RF_POISON, args->workspace_size));
  if (!plan) return rafter_attention_backward(rig->context, args, NULL);
  rf_backward_problem problem;
  RF_TRY(rf_backward_read_args(rig->context, args, true, &problem));
  return rf_backward_run(rig->context, &problem, plan, NULL);
}

static rafter_status check_repeat(const rf_rig *rig, const rf_backward_call *call,
                                  const rf_backward_plan *plan, rf_comparison *comparison) {
  const rafter_attention_backward_args *args = &call->args;
  const rafter_tensor *const outputs[] = {&args->dq, &args->dk, &args->dv, &args->d_sinks};
  static const char *const names[] = {"a second dq", "a second dk", "a second dv",
                                      "a second d_sinks"};
  rafter_tensor first[RF_COUNT(outputs)];
  for (int i = 0; i < RF_COUNT(outputs); i++)
    RF_TRY(rf_arena_copy(rig->host, names[i], outputs[i], &first[i]));
  RF_TRY(rf_backward_run_afresh(rig, call, plan));
  for (int i = 0; i < RF_COUNT(outputs); i++) {
    rafter_tensor second;
    RF_TRY(rf_arena_copy(rig->host, names[i], outputs[i], &second));
    rf_compare_bytes(comparison, names[i], second.data, first[i].data,
                     (size_t)rf_span_bytes(&second));
  }
  return RAFTER_OK;
}

static rafter_status check_plan(const rf_rig *rig, const rf_backward_expected *expected,
                                const rf_backward_call *call, const rf_backward_plan *plan,
                                rf_comparison *comparison) {
  RF_TRY(rf_backward_run_afresh(rig, call, plan));
  RF_TRY(rf_backward_compare(rig, expected, call, comparison));
  const bool must_repeat = call->args.flags & RAFTER_ATTENTION_BACKWARD_DETERMINISTIC;
  return must_repeat && rf_is_gpu(rig->device) ? check_repeat(rig, call, plan, comparison)
                                               : RAFTER_OK;
}

rafter_status rf_backward_check_plans(const rf_rig *rig, const rf_backward_call *call,
                                      rf_outcome *outcome) {
  rf_backward_expected *expected = NULL;
  RF_TRY(rf_backward_expect(rig, call, &expected));
  rf_backward_problem problem;
  RF_TRY(rf_backward_read_args(rig->context, &call->args, true, &problem));
  rf_backward_plan chosen;
  RF_TRY(rf_backward_choose(&rig->context->gpu, &problem, &chosen));
  rf_backward_plan plans[RF_ATTENTION_MAX_KERNELS];
  const int count = rf_backward_candidates(&rig->context->gpu, &problem, plans);

  for (int i = 0; i < count && count > 1; i++) {
    rf_backward_plan_name(&plans[i], outcome->plan, sizeof outcome->plan);
    RF_TRY(check_plan(rig, expected, call, &plans[i], &outcome->comparison));
    if (outcome->comparison.failures) return RAFTER_OK;
  }
  rf_backward_plan_name(&chosen, outcome->plan, sizeof outcome->plan);
  return check_plan(rig, expected, call, NULL, &outcome->comparison);
}
