/* rafter report */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/predict.h"
#include "lab/document/render.h"
#include "lab/report/save.h"
#include "lab/study/study.h"

#define USUAL_GPUS "h100,b100,b200,gb10"
#define USUAL_FOLDER "rafter-report"

enum { HTML = RF_MARKDOWN + 1, FOLDER };

static const rf_field content_options[] = {
    {"gpu", "NAMES", "the GPUs to compare (" USUAL_GPUS " and this machine's)", false},
    CLI_MODEL_OPTIONS,
    {"probes", "FOLDER", "the results of `rafter probe`", false},
    {"bench", "FILES", "JSON files of `rafter bench`", false},
    {"shapes", "FILE", "your kernels' sizes and times, to rank them", false},
    {"model", "PATH", "a Hugging Face config.json, or its folder, to price it", false},
    {"title", "TEXT", "of the page", false},
    {0},
};

static const rf_field output_options[] = {
    {"output", "PATH", "a folder (" USUAL_FOLDER "), or NAME.html with the rest in NAME-files",
     false},
    {"format", "NAME",
     "html, markdown, table, csv or json: that alone, to a file or standard output", false},
    {"json", "FILE", "also write every figure there as JSON", false},
    {0},
};

static const cli_command command = {
    .name = "report",
    .operand = "gpu",
    .about = "Writes one self-contained HTML page on what some GPUs can do, what limits each "
             "operator there, and\nhow far the predictions can be trusted, with the same as "
             "Markdown, SVG and CSV files. It needs no GPU.",
    .examples = "  rafter report\n"
                "  rafter report --gpu h200,b300 --output blackwell.html\n"
                "  rafter report --probes rafter-probes --bench gemm.json,attention.json\n",
    .sections = {{"Contents", content_options}, {"Output", output_options}},
};

typedef struct job {
  const json_t *options;
  json_t *benches;
  const char *path;
  int form;            /* An rf_style, HTML or FOLDER. */
  bool has_side_files; /* A page that was named by --output alone. */
  rf_platforms *platforms;
  rf_selection gpus;
  rf_document document;
} job;

static rafter_status guard_inputs(const char *path, const void *context) {
  static const char *const inputs[] = {"facts", "constants", "shapes", "model"};
  const job *j = context;
  const cli_output output = {.path = path};
  for (int i = 0; i < RF_COUNT(inputs); i++)
    RF_TRY(cli_protect_input(&output, rf_get_text(j->options, inputs[i])));
  for (size_t i = 0; i < json_array_size(j->benches); i++)
    RF_TRY(cli_protect_input(&output, json_string_value(json_array_get(j->benches, i))));
  return cli_protect_model(&output, rf_get_text(j->options, "model"));
}

static rafter_status check_file(const job *j, const char *path) {
  RF_TRY(guard_inputs(path, j));
  return rf_check_destination(path);
}

static rafter_status read_output(job *j) {
  static const rf_choice forms[] = {{"html", HTML},
                                    {"markdown", RF_MARKDOWN},
                                    {"md", RF_MARKDOWN},
                                    {"table", RF_TABLE},
                                    {"txt", RF_TABLE},
                                    {"csv", RF_CSV},
                                    {"json", RF_JSON},
                                    {"htm", HTML},
                                    {0}};
  struct stat found;
  j->path = rf_get_text(j->options, "output");
  const bool is_folder = j->path && stat(j->path, &found) == 0 && S_ISDIR(found.st_mode);
  const char *extension = j->path && !is_folder ? strrchr(j->path, '.') : NULL;
  j->form = j->path && strcmp(j->path, "-") == 0 ? HTML : FOLDER;
  for (const rf_choice *form = forms; extension && !strchr(extension, '/') && form->name; form++)
    if (rf_same_name(form->name, extension)) j->form = form->value;
  j->has_side_files = j->form == HTML && extension && !rf_get_text(j->options, "format");
  RF_TRY(rf_read_choice(j->options, "format", forms, &j->form));
  if (is_folder) j->form = FOLDER;
  if (j->form == FOLDER && !j->path) j->path = USUAL_FOLDER;
  const char *json_path = rf_get_text(j->options, "json");
  RF_TRY(cli_protect_input(&(cli_output){.path = json_path}, j->path));
  RF_TRY(check_file(j, json_path));
  return j->form == FOLDER ? RAFTER_OK : check_file(j, j->path);
}

/* A GPU that the facts lack is left out of the predictions, but its measurements are shown. */
static void add_if_known(job *j, const char *name) {
  if (!name[0] || rf_select_platforms(j->platforms, name, &j->gpus) == RAFTER_OK) return;
  fputs("No predictions for this GPU: ", stderr);
  rf_print_text(rafter_last_error(), stderr);
  fputc('\n', stderr);
}

static rafter_status choose_gpus(job *j) {
  const char *names = rf_get_text(j->options, "gpu");
  const char *probes = rf_get_text(j->options, "probes");
  RF_TRY(rf_select_platforms(j->platforms, names ? names : USUAL_GPUS, &j->gpus));
  if (names) return RAFTER_OK;
  rf_text local = rf_local_gpu_name();
  if (probes) RF_TRY(rf_read_probed_gpu(probes, &local));
  add_if_known(j, local.text);
  return RAFTER_OK;
}

typedef struct printing {
  const rf_document *document;
  int form;
} printing;

static void print(const void *contents, FILE *file) {
  const printing *p = contents;
  if (p->form == HTML)
    rf_print_html(p->document, file);
  else if (p->form == RF_CSV || p->form == RF_JSON)
    rf_print_figures(p->document, p->form, file);
  else
    rf_print_prose(p->document, p->form, false, file);
}

static rafter_status save_folder(const job *j, const char *folder) {
  RF_TRY(rf_save_document(&j->document, folder, guard_inputs, j));
  printf("The report is %s%s.\nIts Markdown, plots and CSV files are in %s.\n", j->path,
         j->form == FOLDER ? "/report.html" : "", folder);
  return RAFTER_OK;
}

static rafter_status save(const job *j) {
  const char *json_path = rf_get_text(j->options, "json");
  if (json_path) RF_TRY(rf_save_file(print, &(printing){&j->document, RF_JSON}, json_path));
  if (j->form == FOLDER) return save_folder(j, j->path);
  RF_TRY(rf_save_file(print, &(printing){&j->document, j->form}, j->path));
  if (!j->has_side_files) return RAFTER_OK;
  char folder[PATH_MAX + 8];
  snprintf(folder, sizeof folder, "%.*s-files", (int)(strrchr(j->path, '.') - j->path), j->path);
  return save_folder(j, folder);
}

static rafter_status run(job *j) {
  const char *benches = rf_get_text(j->options, "bench");
  const char *title = rf_get_text(j->options, "title");
  if (benches) j->benches = rf_split(benches, ',');
  RF_TRY(read_output(j));
  RF_TRY(cli_load_platforms(j->options, &j->platforms));
  RF_TRY(choose_gpus(j));
  const rf_study_files files = {rf_get_text(j->options, "probes"), j->benches,
                                rf_get_text(j->options, "shapes"),
                                rf_get_text(j->options, "model")};
  RF_TRY(rf_write_study(j->platforms, &j->gpus, &files, &j->document));
  if (title) {
    json_decref(j->document.title);
    j->document.title = rf_json_text("%s", title);
  }
  return save(j);
}

cli_exit cli_report(int count, char **arguments) {
  if (cli_wants_help(count, arguments)) return cli_print_help(&command);
  job *j = calloc(1, sizeof *j);
  if (!j) return cli_fail(RF_FAIL(RAFTER_OUT_OF_MEMORY, "there is no memory for the report"));
  json_t *options = json_object();
  j->options = options;
  rafter_status status = cli_parse(&command, count, arguments, options);
  if (status == RAFTER_OK) status = run(j);
  const cli_exit result = status == RAFTER_OK ? CLI_SUCCESS : cli_fail(status);
  rf_document_clear(&j->document);
  rf_platforms_free(j->platforms);
  json_decref(j->benches);
  json_decref(options);
  free(j);
  return result;
}
