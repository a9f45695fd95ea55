/* The section on claims against evidence. A user's own probes replace published figures, and the
 * verdicts follow from whichever there are. */
#include <math.h>

#include "lab/facts/roofline.h"
#include "lab/study/sections.h"

/* Figures within this share of each other agree. */
#define TOLERANCE 0.2

typedef struct judge {
  const rf_study *study;
  json_t *rows;
  unsigned provenance; /* Of the figures that were read since the latest claim. */
} judge;

static void add_claim(judge *j, const char *claim, const char *verdict, json_t *evidence) {
  json_t *row = json_pack("{ss ss so}", "claim", claim, "verdict", verdict, "evidence", evidence);
  rf_set_origin(row, j->provenance ? j->provenance : RF_PUBLISHED);
  json_array_append_new(j->rows, row);
  j->provenance = 0;
}

/* NaN if the probe has no such row. */
static double probed(judge *j, const char *probe, const char *conditions, const char *key) {
  const json_t *row = rf_largest(rf_probed(j->study, probe, conditions), key);
  if (!row) return NAN;
  j->provenance |= rf_origin_of(row);
  return rf_get_number(row, key);
}

static double cycles(judge *j, const char *form) {
  char conditions[200];
  snprintf(conditions, sizeof conditions, "dtype=fp16,bf16 sparsity=dense %s", form);
  return probed(j, "tcgen05_latency", conditions, "cycles");
}

#define PIPELINED "mode=pipelined accumulator=fp32 "
#define ONE_SM PIPELINED "cta_group=1 "

static double fact(judge *j, const char *gpu, rf_topic topic) {
  const rf_sheet *sheet = NULL;
  j->provenance |= RF_PUBLISHED;
  if (rf_find_sheet(j->study->platforms->facts, gpu, &sheet) != RAFTER_OK) return NAN;
  return rf_value(sheet, topic);
}

static bool agree(double a, double b) { return fabs(a / b - 1) <= TOLERANCE; }

/* For evidence that is `figure`, unless that is missing. */
static void add_judged(judge *j, const char *claim, double figure, bool holds, json_t *evidence) {
  if (isfinite(figure)) {
    add_claim(j, claim, holds ? "Borne out" : "Wrong", evidence);
    return;
  }
  json_decref(evidence);
  add_claim(j, claim, "Not measured", json_string("No trustworthy measurement was found."));
}

static void judge_instructions(judge *j) {
  const double widest = cycles(j, PIPELINED "m=256 n=256 a_source=shared");
  const double issue = cycles(j, "mode=issue n=256");
  rf_text of_issue = {"It may be the cost of issuing one."};
  if (!isnan(issue)) snprintf(of_issue.text, sizeof of_issue.text, "Issuing takes %.1f.", issue);
  add_judged(
      j, "`tcgen05.mma` takes about 11 cycles at any tile size.", widest, agree(widest, 11),
      rf_json_text("A pipelined m256n256k16 takes %.1f cycles, so 11 would be %.1f times the "
                   "chip's rate. %s",
                   widest, widest / 11, of_issue.text));

  const double rate = 2.0 * 128 * 256 * 16 / cycles(j, ONE_SM "m=128 n=256 a_source=tmem");
  const double peak = fact(j, "b200", (rf_topic){RF_TENSOR_FLOPS_PER_CLOCK, RF_RATE_BF16, false});
  add_judged(j, "FP32 accumulation halves a B200's throughput.", rate, agree(rate, peak / 2),
             rf_json_text("With FP32 sums an SM does %.0f of its %.0f FLOPs a clock. It is GeForce "
                          "cards that halve.",
                          rate, peak));

  const double low = cycles(j, ONE_SM "m=64 n=64 a_source=shared");
  const double tall = cycles(j, ONE_SM "m=128 n=256 a_source=shared");
  const double share = (64.0 * 64 / low) / (128.0 * 256 / tall);
  add_judged(j, "Tiles of 64 × 64 suit TMEM best.", share, share >= 1,
             rf_json_text("m64n64 reaches %.0f%% of the rate of m128n256. The full rate needs M = "
                          "128 on each SM.",
                          100 * share));
}

static void judge_swap_ab(judge *j) {
  static const char *const gpus[] = {"h100", "b200"};
  double gains[2];
  double tips[2];
  for (int i = 0; i < 2; i++) {
    const json_t *row = json_array_get(
        rf_predicted_on(j->study, &rf_gemm_analysis, gpus[i], "m=16 n=7168 k=8192"), 0);
    gains[i] = rf_get_number(row, "swap_tensor_gain");
    tips[i] = rf_get_number(row, "tipping_instruction_n");
  }
  j->provenance |= RF_PREDICTED;
  add_claim(j, "SwapAB matters less on Blackwell.", gains[1] < gains[0] ? "Likely" : "Unlikely",
            rf_json_text("The tipping N goes from %.0f on an H100 to %.0f on a B200. At 16 tokens "
                         "SwapAB saves %.2f× and %.2f× of their tensor cycles.",
                         tips[0], tips[1], gains[0], gains[1]));
}

static void judge_tmem(judge *j) {
  const double size = fact(j, "b200", (rf_topic){.metric = RF_TMEM_SIZE}) / 1024;
  add_judged(j, "TMEM is 256 KB per SM.", size, agree(size, 256),
             rf_json_text("%.0f KiB: 128 lanes of 512 columns of 32 bits.", size));

  const double read =
      probed(j, "tmem_bw", "operation=load mode=bandwidth beside=nothing", "tb_per_s_per_sm");
  const double written =
      probed(j, "tmem_bw", "operation=store mode=bandwidth beside=nothing", "tb_per_s_per_sm");
  const double wait = probed(j, "tmem_bw", "operation=load mode=latency beside=nothing", "cycles");
  add_judged(
      j, "TMEM reads 16 TB/s and writes 8 TB/s per SM, with a path of 420 cycles.",
      read + written + wait, agree(read, 16) && agree(written, 8) && agree(wait, 420),
      rf_json_text("It reads %.3g TB/s and writes %.3g, and its slowest load takes %.0f cycles.",
                   read, written, wait));

  const double from_tmem = cycles(j, ONE_SM "m=128 n=64 a_source=tmem");
  const double from_shared = cycles(j, ONE_SM "m=128 n=64 a_source=shared");
  const double kept =
      probed(j, "tmem_bw", "operation=load mode=bandwidth beside=shared_loads warps=most",
             "shared_bytes_per_sm_clock") /
      probed(j, "tmem_bw", "operation=none", "shared_bytes_per_sm_clock");
  rf_text contention = {"Contention with other loads is not measured."};
  if (!isnan(kept))
    snprintf(contention.text, sizeof contention.text,
             "Beside loads of TMEM, shared memory keeps %.0f%% of its rate.", 100 * kept);
  static const char adds[] = "TMEM's bandwidth adds to shared memory's.";
  json_t *evidence = rf_json_text("With A in TMEM, m128n64 takes %.1f cycles, not %.1f. %s",
                                  from_tmem, from_shared, contention.text);
  if (from_tmem < from_shared && !agree(kept, 1))
    add_claim(j, adds, "Partly", evidence);
  else
    add_judged(j, adds, from_tmem + from_shared, from_tmem < from_shared, evidence);
}

static void judge_instruction_sets(judge *j) {
  add_claim(j, "Keys and values can stay in TMEM.", "Wrong",
            json_string("Only operand A and the accumulator can. Keys and values are operand B."));
  add_claim(j, "FP4 compiles to OMMA.", "Partly",
            json_string("It is `UTCOMMA` on sm_100. Plain `OMMA` is the `mma.sync` of sm_120."));
  const double capability = fact(j, "gb10", (rf_topic){.metric = RF_CAPABILITY});
  add_judged(j, "GB10, sometimes miswritten GH10, may have `tcgen05`.", capability,
             floor(capability) == 10,
             rf_json_text("Its compute capability is %.1f, for which ptxas rejects those "
                          "instructions.",
                          capability));
}

static void judge_memory(judge *j) {
  const rf_topic bandwidth = {.metric = RF_MEMORY_BANDWIDTH};
  const double small = fact(j, "gb10", bandwidth);
  const double dense = fact(j, "gb10", (rf_topic){RF_TENSOR_PEAK, RF_RATE_FP4, false}) / small;
  const double sparse = fact(j, "gb10", (rf_topic){RF_TENSOR_PEAK, RF_RATE_FP4, true}) / small;
  add_claim(j, "GB10's ridge point is 3,663 FLOP/byte.",
            agree(dense, 3663) ? "Borne out" : "Partly",
            rf_json_text("Sparse FP4 gives %.0f, and dense FP4 %.0f.", sparse, dense));

  const double large = fact(j, "b200", bandwidth);
  const double peak = fact(j, "b200", (rf_topic){RF_TENSOR_PEAK, RF_RATE_FP16, false});
  add_claim(j, "A B200 has 192 GB and 8 TB/s; or 180 GB and 7.7 TB/s.", "Both",
            rf_json_text("The first are the launch figures, and the second those of shipping "
                         "boards. Their FP16 ridge points are %.2f and %.2f. This report uses %.0f "
                         "GiB and %.2g TB/s.",
                         peak / 8e12, peak / 7.7e12,
                         fact(j, "b200", (rf_topic){.metric = RF_MEMORY_SIZE}) / 0x1p30,
                         large / 1e12));

  double reached = probed(j, "mem_bw", "gpu=b200 tier=hbm access=read,tma", "gb_per_s") / 1e3;
  if (isnan(reached))
    reached = fact(j, "b200", (rf_topic){.metric = RF_MEMORY_BANDWIDTH_MEASURED}) / 1e12;
  add_claim(j, "A B200 sustains 7.5 TB/s.",
            reached >= 7.45       ? "Borne out"
            : agree(reached, 7.5) ? "Nearly"
                                  : "Wrong",
            rf_json_text("The best read is %.2f TB/s. The claim's own paper gives 7.48 in one "
                         "version and 4.14 in another.",
                         reached));
}

void rf_write_claims(rf_study *study) {
  static const rf_column columns[] = {{"claim", "claim", RF_PLAIN},
                                      {"verdict", "verdict", RF_PLAIN},
                                      {"evidence", "evidence", RF_PLAIN},
                                      RF_ORIGIN_COLUMN,
                                      {0}};
  rf_section(study->document, "claims", "Claims against evidence");
  rf_paragraph(study->document, 0,
               "These claims about Blackwell are in circulation. Most of the disputed ones are "
               "attributed to arXiv 2512.02189, which is cited here at second hand.");
  judge j = {study, .rows = rf_add_table(study->document, "claims", 0, columns, NULL,
                                         "Each claim, beside what is known.")};
  judge_instructions(&j);
  judge_swap_ab(&j);
  judge_tmem(&j);
  judge_instruction_sets(&j);
  judge_memory(&j);
}
