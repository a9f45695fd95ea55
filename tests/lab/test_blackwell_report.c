/* Blackwell's probes and the report agree on columns, words and units. The probes' host code runs
 * here with stand-ins for its kernels, whose times are made up. */
#define _XOPEN_SOURCE 700 /* For nftw. */

#ifndef RAFTER_WITH_BLACKWELL
#define RAFTER_WITH_BLACKWELL 1
#endif
#define rf_find_tcgen05 find_made_up_mma
#define rf_find_tmem_mover find_made_up_mover
#define rf_sample_loop sample_made_up_loop

#include <ftw.h>
#include <math.h>
#include <stdlib.h>

#include "formats/codec.h"
#define rf_mma rf_probed_mma /* The models have a type of this name too. */
#include "lab/probes/run.h"
#include "lab/probes/tcgen05.c" /* NOLINT(bugprone-suspicious-include) */
#include "lab/probes/tmem.c"    /* NOLINT(bugprone-suspicious-include) */
#undef rf_mma
#include "lab/study/study.h"
#include "model/machine.h"
#include "support/gpus.h"
#include "support/test.h"

enum { SMS = 148, PAIRED_SMS = 146, CLOCK_GHZ = 2 };
enum { ISSUE_CYCLES = 9, WAIT_CYCLES = 40, LOAD_BYTES = 512, STORE_BYTES = 256 };

/* What the probe asked for last. */
static struct kernel {
  bool is_mma, a_in_tmem, waits;
  int sms;
  rf_tcgen05_kind kind;
  rf_tmem_move move;
} kernel;

static struct rf_tmem_figures *figures_of(const rf_loop *loop) {
  return &((rf_tmem_trial *)loop->data)->figures;
}

static rafter_status sum_ones(const rf_loop *loop) {
  static const int depths[] = {16, 8, 32, 32, 64};
  struct rf_tmem_figures *figures = figures_of(loop);
  const int sum = (1 + RF_UNROLL) * depths[kernel.kind];
  const float as_float = (float)sum;
  const uint32_t sum_code = kernel.kind == RF_KIND_NVFP4 ? 1 : figures->instruction >> 4 & 3;
  figures->first_word = sum_code == 0 ? rf_encode_f16(as_float) : (uint32_t)sum;
  if (sum_code == 1) memcpy(&figures->first_word, &as_float, sizeof as_float);
  return RAFTER_OK;
}

rafter_status find_made_up_mma(rf_tcgen05_kind kind, int sms, bool a_in_tmem, rf_tcgen05_mode mode,
                               rf_loop_launch *launch) {
  kernel = (struct kernel){true, a_in_tmem, mode != RF_PIPELINED, sms, .kind = kind};
  *launch = sum_ones;
  return RAFTER_OK;
}

rafter_status find_made_up_mover(rf_tmem_move move, bool one_at_a_time, bool beside,
                                 rf_loop_launch *launch) {
  kernel = (struct kernel){.waits = one_at_a_time, .move = move};
  *launch = NULL;
  return RAFTER_OK;
}

rafter_status sample_made_up_loop(rf_probing *probing, rf_loop_launch launch, rf_loop loop,
                                  rf_sample *sample) {
  struct rf_tmem_figures *figures = figures_of(&loop);
  const int m = (int)(figures->instruction >> 24) * 16;
  const int n = (int)(figures->instruction >> 17 & 63) * 8;
  const int moved_bytes = (loop.threads - RF_BESIDE_THREADS) / WARP_THREADS * RF_TMEM_MOVE_BYTES;
  const double rate = kernel.move == RF_TMEM_LOAD ? LOAD_BYTES : STORE_BYTES;
  const double cycles = kernel.is_mma  ? rf_tcgen05_cycles(m, n, kernel.sms, !kernel.a_in_tmem) +
                                             WAIT_CYCLES * kernel.waits
                        : kernel.waits ? WAIT_CYCLES
                                       : moved_bytes / rate;
  *sample = (rf_sample){cycles / CLOCK_GHZ, 0, 9, cycles, .clock_mhz = 1e3 * CLOCK_GHZ};
  figures->first_word = MOVED_WORD;
  figures->issue_cycles = ISSUE_CYCLES;
  figures->shared_bytes_per_clock = kernel.move == RF_TMEM_IDLE ? 128 : 96;
  return RAFTER_OK;
}

static char folder[] = "/tmp/rafter-blackwell-XXXXXX";
static rf_platforms *platforms;
static rf_document document;

static int probe_and_report(void **state) {
  const rf_probe *const probes[] = {&rf_tcgen05_latency_probe, &rf_tcgen05_throughput_probe,
                                    &rf_tmem_probe};
  rf_prober prober = {.progress = tmpfile()};
  rf_report report = rf_report_start("probe");
  rf_probe_tally tally;
  rf_selection gpus = {0};
  assert_non_null(mkdtemp(folder));
  assert_ok(rf_rig_open(RAFTER_BACKEND_CPU, false, &prober.rig));
  prober.rig.context->gpu = test_b200;
  prober.rig.context->gpu.resident_clusters[1] = SMS;
  prober.rig.context->gpu.resident_clusters[2] = PAIRED_SMS / 2;
  assert_ok(rf_run_probes(&prober, probes, RF_COUNT(probes), folder, &report, &tally));
  assert_int_equal(tally.measured, RF_COUNT(probes));
  json_decref(report.document);
  fclose(prober.progress);
  rf_prober_close(&prober);
  assert_ok(rf_platforms_load(NULL, RF_VENDOR_KERNELS, &platforms));
  assert_ok(rf_select_platforms(platforms, "b200", &gpus));
  assert_ok(rf_write_study(platforms, &gpus, &(rf_study_files){.probes = folder}, &document));
  return 0;
}

static int remove_entry(const char *path, const struct stat *found, int type, struct FTW *walk) {
  return remove(path);
}

static int clear_up(void **state) {
  rf_document_clear(&document);
  rf_platforms_free(platforms);
  return nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

static const json_t *rows_of(const char *id) {
  for (const rf_block *block = document.blocks; block < document.blocks + document.count; block++)
    if (rf_is_exhibit(block) && block->id && strcmp(block->id, id) == 0) return block->rows;
  return NULL;
}

static void assert_evidence(const char *words) {
  const json_t *claims = rows_of("claims");
  for (size_t i = 0; i < json_array_size(claims); i++)
    if (strstr(rf_get_text(json_array_get(claims, i), "evidence"), words) &&
        rf_origin_of(json_array_get(claims, i)) & RF_MEASURED_HERE)
      return;
  fail_msg("no measured claim says \"%s\"", words);
}

static void the_claims_are_judged_on_the_probes(void **state) {
  assert_evidence("m256n256k16 takes 128.0 cycles");
  assert_evidence("Issuing takes 9.0.");
  assert_evidence("does 8192 of its 8192 FLOPs");
  assert_evidence("reads 1.02 TB/s and writes 0.512, and its slowest load takes 40 cycles");
  assert_evidence("m128n64 takes 32.0 cycles, not 48.0");
  assert_evidence("keeps 75% of its rate");
}

static void each_instruction_meets_its_own_prediction(void **state) {
  const json_t *rows = rows_of("instruction-model");
  assert_true(json_array_size(rows) >= 16);
  for (size_t i = 0; i < json_array_size(rows); i++)
    assert_float_equal(rf_get_number(json_array_get(rows, i), "error"), 0, 1e-4);
}

static void rates_are_those_of_the_whole_chip(void **state) {
  const json_t *rows = rows_of("instruction-rates");
  double most[2] = {0};
  for (size_t i = 0; i < json_array_size(rows); i++) {
    const json_t *row = json_array_get(rows, i);
    const bool is_paired = rf_get_number(row, "cta_group") == 2;
    assert_int_equal(rf_get_number(row, "sms"), is_paired ? PAIRED_SMS : SMS);
    most[is_paired] = fmax(most[is_paired], rf_get_number(row, "tflops"));
  }
  const double fp4_tflops_of_sm = 4 * 8192 * CLOCK_GHZ * 1e-3;
  assert_float_equal(most[0], fp4_tflops_of_sm * SMS, 0.1);
  assert_float_equal(most[1], fp4_tflops_of_sm * PAIRED_SMS, 0.1);
}

static void every_column_of_tmem_is_filled(void **state) {
  const json_t *rows = rows_of("tmem");
  assert_int_equal(json_array_size(rows), 2 * RF_COUNT(trials) - 1);
  for (const rf_block *block = document.blocks; block < document.blocks + document.count; block++)
    for (const rf_column *c = block->columns; block->rows == rows && c->key; c++)
      assert_non_null(json_object_get(json_array_get(rows, 1), c->key));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(the_claims_are_judged_on_the_probes),
      cmocka_unit_test(each_instruction_meets_its_own_prediction),
      cmocka_unit_test(rates_are_those_of_the_whole_chip),
      cmocka_unit_test(every_column_of_tmem_is_filled),
  };
  return cmocka_run_group_tests(tests, probe_and_report, clear_up);
}
