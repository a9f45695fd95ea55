/* rafter predict */
#include "cli/predict.h"

#include <string.h>

#include "lab/llm/llm.h"

#define USUAL_GPU "h100"

/* Of more cases, a table shows only the results. */
enum { MOST_DETAILED_CASES = 6 };

const rf_field cli_target_options[] = {
    {"gpu", "NAMES", "such as h100, b200 or gb10 (this machine's, or else " USUAL_GPU ")", false},
    CLI_MODEL_OPTIONS,
    {0},
};

static const rf_analysis *const analyses[] = {
    &rf_gemm_analysis,  &rf_attention_analysis,     &rf_moe_analysis,  &rf_stream_analysis,
    &rf_chain_analysis, &rf_decompression_analysis, &rf_model_analysis};

rafter_status cli_load_platforms(const json_t *options, rf_platforms **platforms) {
  const char *constants = rf_get_text(options, "constants");
  int family = RF_VENDOR_KERNELS;
  RF_TRY(rf_read_choice(options, "kernels", rf_families, &family));
  RF_TRY(rf_platforms_load(rf_get_text(options, "facts"), family, platforms));
  return constants ? rf_read_constants(constants, (*platforms)->constants) : RAFTER_OK;
}

rafter_status cli_read_targets(const json_t *options, const cli_output *output,
                               cli_targets *targets) {
  const char *names = rf_get_text(options, "gpu");
  *targets = (cli_targets){0};
  RF_TRY(cli_protect_input(output, rf_get_text(options, "facts")));
  RF_TRY(cli_protect_input(output, rf_get_text(options, "constants")));
  RF_TRY(cli_load_platforms(options, &targets->platforms));
  if (names) return rf_select_platforms(targets->platforms, names, &targets->gpus);
  const rf_text local = rf_local_gpu_name();
  targets->is_guess = !local.text[0] || rf_select_platforms(targets->platforms, local.text,
                                                            &targets->gpus) != RAFTER_OK;
  if (!targets->is_guess) return RAFTER_OK;
  return rf_select_platforms(targets->platforms, USUAL_GPU, &targets->gpus);
}

void cli_note_guess(const cli_targets *targets, rf_report *report) {
  if (targets->is_guess)
    rf_add_note(report,
                "This machine has no known GPU, so " USUAL_GPU " stands in; --gpu chooses.");
}

static void add_usual_sizes(const rf_analysis *analysis, json_t *options, rf_report *report) {
  for (const rf_field *field = analysis->fields; field->required; field++)
    if (rf_get_text(options, field->name) || !analysis->usual_sizes) return;
  json_t *usual = json_loads(analysis->usual_sizes, 0, NULL);
  json_object_update_missing(options, usual);
  json_decref(usual);
  rf_add_note(report, "No size was given, so these are examples; --help lists the options.");
}

static rafter_status analyse(const rf_analysis *analysis, json_t *options,
                             const cli_targets *targets, rf_report *report) {
  add_usual_sizes(analysis, options, report);
  const char *family = rf_choice_name(rf_families, (int)targets->platforms->family);
  rf_set_text(report->document, "title", "Predicted: %s, with %s kernels", analysis->name, family);
  rf_set_text(report->document, "op", "%s", analysis->name);
  rf_set_text(report->document, "kernels", "%s", family);
  cli_note_guess(targets, report);
  return rf_analyse(analysis, &targets->gpus, options, report);
}

static void show_advice(rf_report *report) {
  for (size_t i = 0; i < json_array_size(report->results); i++) {
    const json_t *row = json_array_get(report->results, i);
    const char *precision = rf_get_text(row, "precision");
    json_array_insert_new(report->notes, i,
                          rf_json_text("%s, %s%s%s: %s", rf_get_text(row, "gpu"),
                                       rf_get_text(row, "shape"), precision ? ", " : "",
                                       precision ? precision : "", rf_get_text(row, "advice")));
  }
}

/* Whether a view has anything to show beyond which case a row is. */
static bool has_figures(const rf_appendix *view, const rf_report *report) {
  const json_t *rows = json_object_get(report->document, view->key);
  for (size_t i = 0; i < json_array_size(rows); i++)
    for (const rf_column *column = view->columns; column->key; column++)
      if (column->title && json_is_number(json_object_get(json_array_get(rows, i), column->key)))
        return true;
  return false;
}

static cli_exit print(const rf_analysis *analysis, const cli_output *output, rf_report *report) {
  const bool is_detailed = json_array_size(report->results) <= MOST_DETAILED_CASES;
  const rf_all_columns all = rf_merge_views(analysis->tables, "results");
  rf_appendix shown[8] = {0};
  int count = 0;
  for (const rf_appendix *table = analysis->tables + 1; table->key; table++)
    if ((is_detailed || strcmp(table->key, "results") == 0) && has_figures(table, report))
      shown[count++] = *table;
  rf_report printed = *report;
  printed.result_columns[0] = output->style == RF_CSV ? all.list : analysis->tables->columns;
  printed.appendices = shown;
  if (output->style == RF_TABLE || output->style == RF_MARKDOWN) {
    if (is_detailed)
      show_advice(report);
    else
      rf_add_note(report, "Advice and details are shown for up to %d cases; JSON always has them.",
                  MOST_DETAILED_CASES);
  }
  return cli_finish(output, &printed, CLI_SUCCESS);
}

rafter_status cli_protect_model(const cli_output *output, const char *path) {
  if (!path) return RAFTER_OK;
  const rf_llm_files files = rf_find_llm_files(path);
  RF_TRY(cli_protect_input(output, files.config));
  return cli_protect_input(output, files.quantization);
}

/* `kind` is what the operator's own name says of a stream, if anything. */
static cli_exit run(const rf_analysis *analysis, const char *kind, int count, char **arguments) {
  char name[48];
  snprintf(name, sizeof name, "predict %s", analysis->name);
  cli_command command = {.name = name,
                         .operand = analysis == &rf_model_analysis ? "model" : NULL,
                         .about = analysis->about,
                         .examples = analysis->examples,
                         .sections = {{"Case (commas give every combination)", analysis->fields},
                                      {"Target", cli_target_options},
                                      {"Output", cli_output_options}}};
  if (analysis->more_fields)
    command.sections[3] = (cli_section){"Several GPUs", analysis->more_fields};
  if (cli_wants_help(count, arguments)) return cli_print_help(&command);
  json_t *options = kind ? json_pack("{ss}", "kind", kind) : json_object();
  rf_report report = rf_report_start("predict");
  cli_output output;
  cli_targets targets = {0};
  rafter_status status = cli_parse(&command, count, arguments, options);
  if (status == RAFTER_OK) status = cli_read_output(options, RF_TABLE, &output);
  if (status == RAFTER_OK) status = cli_protect_model(&output, rf_get_text(options, "model"));
  if (status == RAFTER_OK) status = cli_read_targets(options, &output, &targets);
  if (status == RAFTER_OK) status = analyse(analysis, options, &targets, &report);
  const cli_exit result =
      status == RAFTER_OK ? print(analysis, &output, &report) : cli_fail(status);
  rf_platforms_free(targets.platforms);
  json_decref(report.document);
  json_decref(options);
  return result;
}

static cli_exit print_overview(void) {
  printf("Usage: rafter predict OPERATOR [OPTIONS]\n"
         "       rafter predict --shapes FILE [OPTIONS]\n"
         "       rafter predict --model PATH [OPTIONS]\n\n"
         "Says how long an operator should take on any GPU, what limits it and what to change. It "
         "needs no GPU.\n\nOperators:\n");
  for (int i = 0; i < RF_COUNT(analyses); i++)
    printf("  %-12s%s\n", analyses[i]->name, analyses[i]->about);
  printf("\nAll take --gpu, --kernels, --facts, --format and --output. `rafter predict OPERATOR "
         "--help` and\n`rafter predict --shapes --help` list the options.\n\nExamples:\n"
         "  rafter predict gemm --gpu h100,b200 --m 16 --n 4096 --k 7168 --dtype nvfp4\n"
         "  rafter predict --shapes my-kernels.csv\n"
         "  rafter predict --model Llama-3.1-8B --gpu h100,b200,gb10 --batch 32\n");
  return CLI_SUCCESS;
}

static bool has_option(int count, char **arguments, const char *name) {
  for (int i = 0; i < count; i++) {
    char given[64];
    snprintf(given, sizeof given, "%.*s", (int)strcspn(arguments[i], "="), arguments[i]);
    if (strncmp(given, "--", 2) == 0 && rf_same_name(given, name)) return true;
  }
  return false;
}

/* The one that has the most of the given options; NULL if there are none of any. */
static const rf_analysis *guess_analysis(int count, char **arguments) {
  const rf_analysis *best = NULL;
  int most = 0;
  for (int i = 0; i < RF_COUNT(analyses); i++) {
    int given = 0;
    for (const rf_field *field = analyses[i]->fields; field->name; field++)
      given += has_option(count, arguments, field->name) * (field->required ? 2 : 1);
    if (given > most) best = analyses[i];
    most = (int)rf_max(most, given);
  }
  return best;
}

static cli_exit run_named(const char *name, int count, char **arguments) {
  if (rf_same_name(name, "copy") || rf_same_name(name, "triad"))
    return run(&rf_stream_analysis, name, count, arguments);
  if (rf_same_name(name, "decompression")) name = rf_decompression_analysis.name;
  rf_name_list names = {""};
  for (int i = 0; i < RF_COUNT(analyses); i++) {
    if (rf_same_name(name, analyses[i]->name))
      return has_option(count, arguments, "shapes") ? cli_predict_shapes(count, arguments)
                                                    : run(analyses[i], NULL, count, arguments);
    rf_list_name(&names, analyses[i]->name);
  }
  return cli_fail(RF_INVALID("\"%.80s\" is not an operator; it must be one of %s, or follow "
                             "--shapes or --model",
                             name, names.text));
}

cli_exit cli_predict(int count, char **arguments) {
  if (count && arguments[0][0] != '-') return run_named(arguments[0], count - 1, arguments + 1);
  if (has_option(count, arguments, "shapes")) return cli_predict_shapes(count, arguments);
  const rf_analysis *analysis =
      has_option(count, arguments, "model") ? &rf_model_analysis : guess_analysis(count, arguments);
  if (!analysis && cli_wants_help(count, arguments)) return print_overview();
  return run(analysis ? analysis : &rf_gemm_analysis, NULL, count, arguments);
}
