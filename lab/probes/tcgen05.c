/* The issue cost, latency and throughput of tcgen05.mma. */
#include <string.h>

#include "core/tensor.h"
#include "lab/data/memory.h"
#include "lab/data/random.h"
#include "lab/probes/tcgen05_forms.h"
#include "lab/probes/tmem_trial.h"

static const char *const mode_names[] = {
    [RF_ISSUE] = "issue", [RF_ISSUE_TO_RESULT] = "issue_to_result", [RF_PIPELINED] = "pipelined"};

static rafter_status find(const rf_tcgen05_form *form, rf_tcgen05_mode mode,
                          rf_loop_launch *launch) {
  return RF_WITH_BLACKWELL(
      rf_find_tcgen05(form->type->kind, form->sms, form->a_in_tmem, mode, launch));
}

/* Multiplies ones, so that an instruction other than the one meant gives an error and no figure. */
static rafter_status check_sums(const rf_rig *rig, const rf_tcgen05_form *form, rf_loop *loop) {
  rf_loop_launch launch = NULL;
  struct rf_tmem_figures figures;
  RF_TRY(find(form, RF_PIPELINED, &launch));
  RF_TRY(rf_make_trial(rig, form->type->ones, rf_tcgen05_descriptor(form), loop));
  rf_loop once = *loop;
  once.iterations = 1;
  RF_TRY(rf_arena_take(rig->memory, "spans", sizeof *once.spans * 2, &once.spans));
  RF_TRY(rf_arena_take(rig->memory, "sink", sizeof *once.sink * RF_TMEM_THREADS, &once.sink));
  RF_TRY(launch(&once));
  RF_TRY(rf_read_trial(rig, loop, &figures));
  const double sum = rf_tcgen05_sum(form->type, figures.first_word);
  const int expected = (1 + RF_UNROLL) * form->type->k;
  if (sum == expected) return RAFTER_OK;
  return RF_FAIL(RAFTER_CUDA_ERROR, "m%dn%d in %s on %d SMs summed ones to %g, and not to %d",
                 form->m, form->n, form->type->dtype, form->sms, sum, expected);
}

/* Random values: equal ones would take less power, and so run at a higher clock. */
static rafter_status fill_operands(const rf_rig *rig, rafter_dtype dtype, const rf_loop *loop) {
  const int64_t count = RF_OPERAND_WORDS * 32 / rafter_dtype_bits(dtype);
  const rafter_tensor operands =
      rafter_tensor_contiguous(loop->data, dtype, rig->device, 1, &count);
  return dtype == RAFTER_U8 ? rf_fill_bytes(&operands, rig->seed, 0, UINT8_MAX)
                            : rf_fill_normal(&operands, rig->seed, 0.25F);
}

static json_t *add_row(rf_probing *probing, const rf_tcgen05_form *form, const rf_sample *sample) {
  json_t *row = rf_add_sample_row(probing, sample);
  json_object_update_new(row,
                         json_pack("{ss ss ss si si si ss si}", "dtype", form->type->dtype,
                                   "accumulator", form->type->accumulator, "sparsity", "dense", "m",
                                   form->m, "n", form->n, "k", form->type->k, "a_source",
                                   form->a_in_tmem ? "tmem" : "shared", "cta_group", form->sms));
  return row;
}

static bool is_largest(const rf_tcgen05_form *form) {
  return form->m == 256 && form->n == 256 && !form->a_in_tmem;
}

static json_t *title(const rf_tcgen05_form *form, const char *what) {
  return rf_json_text("m%dn%dk%d %s into %s, %s", form->m, form->n, form->type->k,
                      form->type->dtype, form->type->accumulator, what);
}

static rafter_status time_latency(rf_probing *probing, const rf_tcgen05_form *form, rf_loop loop) {
  for (rf_tcgen05_mode mode = RF_ISSUE; mode <= RF_PIPELINED; mode++) {
    rf_loop_launch launch = NULL;
    rf_sample sample;
    struct rf_tmem_figures figures;
    RF_TRY(find(form, mode, &launch));
    RF_TRY(rf_sample_loop(probing, launch, loop, &sample));
    RF_TRY(rf_read_trial(probing->rig, &loop, &figures));
    const double cycles = mode == RF_ISSUE ? figures.issue_cycles : sample.cycles;
    json_t *row = add_row(probing, form, &sample);
    rf_set_text(row, "mode", "%s", mode_names[mode]);
    rf_set_number(row, "cycles", cycles);
    rf_set_number(row, "ns", sample.ns * cycles / sample.cycles);
    if (is_largest(form) && strcmp(form->type->dtype, "bf16") == 0)
      rf_add_headline(probing, row, "cycles", "cycles", title(form, mode_names[mode]));
  }
  return RAFTER_OK;
}

static rafter_status time_throughput(rf_probing *probing, const rf_tcgen05_form *form,
                                     rf_loop loop) {
  const double flops_of_sm = 2.0 * form->m * form->n * form->type->k / form->sms;
  rf_loop_launch launch = NULL;
  RF_TRY(find(form, RF_PIPELINED, &launch));
  for (int chip = 0; chip <= 1; chip++) {
    loop.blocks = form->sms * (chip ? probing->gpu->resident_clusters[form->sms] : 1);
    rf_sample sample;
    RF_TRY(rf_sample_loop(probing, launch, loop, &sample));
    json_t *row = add_row(probing, form, &sample);
    rf_set_integer(row, "sms", loop.blocks);
    rf_set_number(row, "cycles", sample.cycles);
    rf_set_number(row, "flops_per_sm_clock", flops_of_sm / sample.cycles);
    rf_set_number(row, "tflops", flops_of_sm * loop.blocks / sample.ns / 1e3);
    if (chip && is_largest(form))
      rf_add_headline(probing, row, "tflops", "TFLOP/s", title(form, "whole chip"));
  }
  return RAFTER_OK;
}

static rafter_status time_each(rf_probing *probing,
                               rafter_status (*time)(rf_probing *, const rf_tcgen05_form *,
                                                     rf_loop)) {
  RF_TRY(rf_require_tcgen05(probing->gpu));
  rf_tcgen05_form forms[RF_MOST_TCGEN05_FORMS];
  const int count = rf_list_tcgen05_forms(forms);
  for (int i = 0; i < count; i++) {
    rf_show_progress(probing, i, count);
    rf_rig_reset(probing->rig);
    rf_loop loop = {.blocks = forms[i].sms, .threads = RF_TMEM_THREADS};
    RF_TRY(check_sums(probing->rig, &forms[i], &loop));
    RF_TRY(fill_operands(probing->rig, forms[i].type->values, &loop));
    RF_TRY(time(probing, &forms[i], loop));
  }
  return RAFTER_OK;
}

static rafter_status probe_latency(rf_probing *p) { return time_each(p, time_latency); }
static rafter_status probe_throughput(rf_probing *p) { return time_each(p, time_throughput); }

static const rf_column form_columns[] = {
    {.key = "dtype"}, {.key = "accumulator"}, {.key = "sparsity"},  {.key = "m"}, {.key = "n"},
    {.key = "k"},     {.key = "a_source"},    {.key = "cta_group"}, {0}};
static const rf_column latency_columns[] = {{.key = "mode"}, {.key = "cycles"}, {.key = "ns"}, {0}};
static const rf_column throughput_columns[] = {
    {.key = "sms"}, {.key = "cycles"}, {.key = "flops_per_sm_clock"}, {.key = "tflops"}, {0}};

const rf_probe rf_tcgen05_latency_probe = {
    "tcgen05_latency",
    "tcgen05.mma's cost to issue and to complete (never run)",
    {form_columns, latency_columns, rf_sample_columns},
    probe_latency};
const rf_probe rf_tcgen05_throughput_probe = {
    "tcgen05_throughput",
    "tcgen05.mma's rate on one SM, a pair and all (never run)",
    {form_columns, throughput_columns, rf_sample_columns},
    probe_throughput};
