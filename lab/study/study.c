#include <string.h>

#include "lab/report/environment.h"
#include "lab/study/sections.h"
#include "lab/validate/evidence.h"

static const struct {
  const char *term, *meaning;
} terms[] = {
    {"Peak", "SMs × FLOPs per SM per clock × the rated clock, for dense operands. A multiply-add "
             "is two FLOPs."},
    {"Ridge point", "The FLOPs for each byte at which a tier of memory stops being the limit."},
    {"Roofline", "The longer of the arithmetic at the peak and the least traffic at the memory's "
                 "rate. No kernel that reads from device memory beats it."},
    {"Limit", "The resource that alone would take the longest: tensor cores, softmax, memory, L2, "
              "shared memory, TMEM, or launch and latency."},
    {"Tipping point", "The size at which the tensor cores become the limit."},
    {"Tile and wave quantisation", "Work lost because the last tile is partly empty, or because "
                                   "the last wave of blocks leaves SMs idle."},
    {"SwapAB", "Computing the transposed product, so that few tokens fill the instruction's "
               "adjustable N side and not its fixed M side."},
    {"TMEM", "Tensor memory. On sm_100 it holds the accumulators, and may hold operand A."},
    {"Error", "The mean of |predicted − measured| / measured, on shapes that no fit saw."},
};

static void write_scope(const rf_study *study) {
  static const rf_column columns[] = {
      {"term", "term", RF_PLAIN}, {"meaning", "meaning", RF_PLAIN}, {0}};
  rf_document *d = study->document;
  rf_section(d, "scope", "Scope and definitions");
  rf_paragraph(d, 0,
               "This report says how long matrix products, attention and mixtures of experts "
               "should take on these GPUs, what limits them, and how far that can be trusted. "
               "Predictions are for %s, on operands that start in device memory. Every figure "
               "has one of four marks:",
               study->platforms->family == RF_RAFTER_KERNELS ? "Rafter's kernels"
                                                             : "the best library kernels");
  const bool has_own =
      json_array_size(rf_where(study, study->inputs, "origin=measured*")) || study->files->shapes;
  rf_item(d, RF_MEASURED_HERE, "Timed by whoever made this report.%s",
          has_own ? "" : " This one has none.");
  rf_item(d, RF_RECORDED, "Timed earlier with Rafter's own commands, and shipped with it.");
  rf_item(d, RF_PUBLISHED,
          "Stated by a vendor or measured by others, or arithmetic on such figures.");
  rf_item(d, RF_PREDICTED, "Computed by the cost model. It is no measurement.");
  rf_paragraph(d, 0, "In plots, dots are measurements and lines are not.");
  json_t *rows = rf_add_table(d, "terms", 0, columns, NULL, "Terms.");
  for (int i = 0; i < RF_COUNT(terms); i++)
    json_array_append_new(rows,
                          json_pack("{ss ss}", "term", terms[i].term, "meaning", terms[i].meaning));
}

static void start(rf_study *study) {
  static const rf_column columns[] = {{.key = "value"}, {.key = "meaning"}, {0}};
  rf_document *d = study->document;
  rf_name_list names = {""};
  d->palette = json_object();
  for (int i = 0; i < study->gpus->count; i++) {
    rf_list_name(&names, study->gpus->platforms[i]->name);
    rf_set_integer(d->palette, study->gpus->platforms[i]->name, i);
  }
  const json_t *now = rf_keep(study, rf_report_start("report").document);
  d->title = json_string("Tensor cores: peaks, limits and predictions");
  d->subtitle = rf_json_text("%s · Rafter %s, commit %s · %.10s", names.text, rafter_version(),
                             rf_commit, rf_get_text(now, "timestamp"));
  study->headlines = rf_add_block(d, (rf_block){RF_HEADLINES, "headlines", .columns = columns},
                                  json_string("Main findings"));
}

static rafter_status write_sections(rf_study *study) {
  RF_TRY(rf_read_probes(study));
  RF_TRY(rf_read_benches(study));
  RF_TRY(rf_gather_evidence(study->platforms->facts, study->evidence));
  start(study);
  write_scope(study);
  rf_write_hardware(study);
  rf_write_rooflines(study);
  rf_write_instructions(study);
  rf_write_memory(study);
  RF_TRY(rf_write_cases(study));
  RF_TRY(rf_write_accuracy(study));
  rf_write_guidelines(study);
  rf_write_claims(study);
  rf_write_unknowns(study);
  rf_write_method(study);
  return RAFTER_OK;
}

rafter_status rf_write_study(rf_platforms *platforms, const rf_selection *gpus,
                             const rf_study_files *files, rf_document *document) {
  rf_study study = {document, platforms, gpus, files, .kept = json_array()};
  study.probes = rf_keep(&study, json_object());
  study.evidence = rf_keep(&study, json_object());
  study.benched = rf_keep(&study, json_array());
  study.inputs = rf_keep(&study, json_array());
  const rafter_status status = write_sections(&study);
  json_decref(study.kept);
  return status;
}
