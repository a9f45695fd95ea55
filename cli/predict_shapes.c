/* rafter predict --shapes */
#include <errno.h>
#include <string.h>

#include "cli/predict.h"
#include "lab/explain/shapes_file.h"
#include "lab/report/save.h"

enum { USUAL_TOP = 100, MOST_KEPT = 10000 };

static const rf_field file_options[] = {
    {"shapes", "FILE", "a table of GEMM, attention or MoE sizes; - is standard input", true},
    {"dtype", "NAME", "for rows that have none (bf16)", false},
    {"top", "COUNT", "rows in a table, and in JSON's ranking (100)", false},
    {0},
};

static const cli_command command = {
    .name = "predict --shapes FILE",
    .about =
        "Predicts each row of a file, whose columns are the operators' options, with gpu, op "
        "and name.\nA time_us column ranks your kernels by their distance from the limit. CSV "
        "and JSON have all\nrows in order, with predicted_us added. --gpu replaces the file's.",
    .examples = "  rafter predict --shapes my-kernels.csv --top 10\n"
                "  rafter predict --shapes layers.csv --gpu h100,b200 --format csv\n",
    .sections = {{"File", file_options},
                 {"Target", cli_target_options},
                 {"Output", cli_output_options}},
};

/* Rows wait in a temporary file, so that a bad one at the end leaves no half of a result. */
static rafter_status open_spool(bool is_needed, FILE **spool) {
  *spool = is_needed ? tmpfile() : NULL;
  if (is_needed && !*spool)
    return RF_FAIL(RAFTER_FILE_ERROR, "cannot make a temporary file: %s", strerror(errno));
  return RAFTER_OK;
}

static rafter_status rewind_spool(FILE *spool) {
  if (!spool || (fflush(spool) == 0 && !ferror(spool) && fseek(spool, 0, SEEK_SET) == 0))
    return RAFTER_OK;
  return RF_FAIL(RAFTER_FILE_ERROR, "cannot write a temporary file: %s", strerror(errno));
}

static void copy_spool(FILE *spool, FILE *file) {
  char buffer[1 << 16];
  for (size_t length = sizeof buffer; length == sizeof buffer;) {
    length = fread(buffer, 1, sizeof buffer, spool);
    fwrite(buffer, 1, length, file);
  }
}

typedef struct outcome {
  const rf_shapes_job *job;
  const rf_report *report;
} outcome;

static void write_csv(const void *contents, FILE *file) {
  copy_spool(((const outcome *)contents)->job->csv, file);
}

/* The document, with every row as its results and the report's own as "ranking". */
static void write_json(const void *contents, FILE *file) {
  const outcome *o = contents;
  json_t *rest = json_copy(o->report->document);
  json_t *ranking = json_array();
  for (size_t i = 0; i < json_array_size(o->report->results); i++)
    if (json_object_get(json_array_get(o->report->results, i), "rank"))
      json_array_append(ranking, json_array_get(o->report->results, i));
  json_object_set_new(rest, "ranking", ranking);
  json_object_del(rest, "results");
  json_object_del(rest, "title");
  fputs("{\n \"results\": [\n", file);
  if (fseek(o->job->json, 0, SEEK_SET) == 0) copy_spool(o->job->json, file);
  fputs("\n ],", file);
  json_dumpf(rest, file, JSON_EMBED | JSON_INDENT(1) | JSON_REAL_PRECISION(7));
  fputs("}\n", file);
  json_decref(rest);
}

static cli_exit finish(const cli_output *output, const outcome *o) {
  rafter_status status = RAFTER_OK;
  cli_exit result = CLI_SUCCESS;
  if (output->style == RF_TABLE || output->style == RF_MARKDOWN) {
    result = cli_finish(&(cli_output){output->style, output->path, NULL}, o->report, CLI_SUCCESS);
  } else {
    cli_print_notes(o->report);
    status = rf_save_file(output->style == RF_CSV ? write_csv : write_json, o, output->path);
  }
  if (status == RAFTER_OK && output->json_path)
    status = rf_save_file(write_json, o, output->json_path);
  if (status == RAFTER_OK) return result;
  cli_fail(status);
  return CLI_FAILED;
}

static rafter_status run(const json_t *options, cli_output *output, cli_targets *targets,
                         rf_shapes_job *job, rf_report *report) {
  rf_precision precision = RF_BF16;
  *job = (rf_shapes_job){.path = rf_get_text(options, "shapes"),
                         .gpus = &targets->gpus,
                         .overrides_gpu = rf_get_text(options, "gpu") != NULL,
                         .dtype = rf_get_text(options, "dtype"),
                         .top = USUAL_TOP};
  RF_TRY(rf_require_fields(options, file_options));
  RF_TRY(rf_read_precision(options, "dtype", &precision));
  RF_TRY(rf_read_integer(options, "top", 1, MOST_KEPT, &job->top));
  RF_TRY(cli_read_output(options, RF_TABLE, output));
  RF_TRY(cli_protect_input(output, job->path));
  RF_TRY(cli_read_targets(options, output, targets));
  job->platforms = targets->platforms;
  RF_TRY(open_spool(output->style == RF_CSV, &job->csv));
  RF_TRY(open_spool(output->style == RF_JSON || output->json_path, &job->json));
  RF_TRY(rf_predict_file(job, report));
  if (job->rows_without_gpu) cli_note_guess(targets, report);
  rf_set_text(report->document, "kernels", "%s",
              rf_choice_name(rf_families, (int)targets->platforms->family));
  RF_TRY(rewind_spool(job->csv));
  return rewind_spool(job->json);
}

cli_exit cli_predict_shapes(int count, char **arguments) {
  if (cli_wants_help(count, arguments)) return cli_print_help(&command);
  json_t *options = json_object();
  rf_report report = rf_report_start("predict");
  cli_output output = {0};
  cli_targets targets = {0};
  rf_shapes_job job = {0};
  rafter_status status = cli_parse(&command, count, arguments, options);
  if (status == RAFTER_OK) status = run(options, &output, &targets, &job, &report);
  const cli_exit result =
      status == RAFTER_OK ? finish(&output, &(outcome){&job, &report}) : cli_fail(status);
  if (job.csv) fclose(job.csv);
  if (job.json) fclose(job.json);
  rf_platforms_free(targets.platforms);
  json_decref(report.document);
  json_decref(options);
  return result;
}
