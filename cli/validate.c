/* rafter validate */
#include <math.h>
#include <string.h>

#include "cli/timings.h"
#include "lab/validate/evidence.h"

static const rf_field options[] = {
    {"by_limit", NULL, "also give the errors for each predicted limit", false},
    {"table", "NAME", "errors (default), points, picks, swaps, tiles, probes or limits", false},
    {0},
};

static const cli_command command = {
    .name = "validate",
    .operand = "file",
    .about = "Compares predictions with measured times, and gives their mean absolute percentage\n"
             "error. A file has the columns of a shapes file, and time_us. Without one, it shows\n"
             "the evidence that comes with Rafter.",
    .examples = "  rafter validate\n"
                "  rafter validate timings.csv --gpu h100 --by-limit\n"
                "  rafter validate --table swaps\n",
    .sections = {{"Timings", cli_timings_options},
                 {"Tables", options},
                 {"Output", cli_output_options}},
};

static const rf_column plan_summary_columns[] = {
    {"gpu", "gpu", RF_PLAIN},
    {"cases", "GEMMs swept", RF_PLAIN},
    {"loss", "pick over best", RF_PERCENT},
    {"worst_loss", "at worst", RF_PERCENT},
    {"swap_cases", "in both orders", RF_PLAIN},
    {"swap_error", "SwapAB gain's MAPE", RF_PERCENT},
    {0},
};

static json_t *summary_for(const json_t *row, json_t *summary) {
  json_t *gpu = json_object_get(row, "gpu");
  for (size_t i = 0; i < json_array_size(summary); i++)
    if (json_equal(json_object_get(json_array_get(summary, i), "gpu"), gpu))
      return json_array_get(summary, i);
  json_t *own = rf_add_row(summary);
  json_object_set(own, "gpu", gpu);
  return own;
}

static void add_to_mean(json_t *row, const char *count_key, const char *key, double value) {
  const double count = rf_get_number(row, count_key);
  rf_set_number(row, key, (count * rf_get_number(row, key) + value) / (count + 1));
  rf_set_integer(row, count_key, (int64_t)count + 1);
}

static void sum_up_plans(const json_t *evidence, json_t *summary) {
  const json_t *picks = json_object_get(evidence, "picks"),
               *swaps = json_object_get(evidence, "swaps");
  for (size_t i = 0; i < json_array_size(picks); i++) {
    json_t *row = summary_for(json_array_get(picks, i), summary);
    const double loss = rf_get_number(json_array_get(picks, i), "loss");
    add_to_mean(row, "cases", "loss", loss);
    rf_set_number(row, "worst_loss", fmax(loss, rf_get_number(row, "worst_loss")));
  }
  for (size_t i = 0; i < json_array_size(swaps); i++) {
    const json_t *swap = json_array_get(swaps, i);
    const double ratio =
        rf_get_number(swap, "predicted_gain") / rf_get_number(swap, "measured_gain");
    add_to_mean(summary_for(swap, summary), "swap_cases", "swap_error", fabs(ratio - 1));
  }
}

static rafter_status find_table(const json_t *given, bool has_files, const rf_appendix **table) {
  const char *name = rf_get_text(given, "table") ? rf_get_text(given, "table") : "errors";
  rf_name_list names = {""};
  for (*table = rf_evidence_tables; (*table)->key; ++*table) {
    if (has_files && rf_name_matches("points,probes,limits", (*table)->key)) continue;
    if (rf_same_name((*table)->key, name)) return RAFTER_OK;
    rf_list_name(&names, (*table)->key);
  }
  return rf_refuse_field(given, "table", "one of %s%s", names.text,
                         has_files ? " with a file, whose rows `rafter predict --shapes` lists"
                                   : "");
}

static rafter_status gather(rf_sampler *sampler, const json_t *paths, bool by_limit,
                            json_t *evidence, rf_report *report) {
  int64_t untimed = 0;
  for (size_t i = 0; i < json_array_size(paths); i++)
    RF_TRY(rf_validate_file(sampler, json_string_value(json_array_get(paths, i)), by_limit,
                            evidence, &untimed));
  if (untimed) rf_add_note(report, "Rows without a time were left out: %lld.", (long long)untimed);
  return json_array_size(paths) ? RAFTER_OK : rf_gather_evidence_with(sampler, by_limit, evidence);
}

static void explain_errors(bool has_files, rf_report *report) {
  rf_add_note(report,
              "MAPE is the mean of |predicted - measured| / measured. No fit uses the unseen "
              "rows, and the bias is theirs. The roofline is at the peak rates.");
  if (!has_files)
    rf_add_note(report, "The vendors' timings do not come with Rafter: their errors were computed "
                        "earlier, with the built-in constants.");
}

static rafter_status validate(const json_t *given, rf_sampler *sampler, const json_t *paths,
                              rf_report *report) {
  const rf_appendix *table = NULL;
  bool by_limit = false;
  RF_TRY(find_table(given, json_array_size(paths) > 0, &table));
  RF_TRY(rf_read_flag(given, "by_limit", &by_limit));
  json_t *evidence = json_object();
  const rafter_status status = gather(sampler, paths, by_limit, evidence, report);
  rf_set_text(report->document, "title", "Predictions against measurements");
  report->result_columns[0] = table->columns;
  report->summary_columns = plan_summary_columns;
  json_array_extend(report->results, json_object_get(evidence, table->key));
  if (rf_name_matches("errors,picks,swaps", table->key)) sum_up_plans(evidence, report->summary);
  if (table == rf_evidence_tables) explain_errors(json_array_size(paths) > 0, report);
  json_decref(evidence);
  return status;
}

static rafter_status fill(const json_t *given, const cli_output *output, rf_report *report) {
  return cli_fill_from_timings(given, output, validate, report);
}

cli_exit cli_validate(int count, char **arguments) {
  return cli_run_report(&command, fill, count, arguments);
}
