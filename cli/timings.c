#include "cli/timings.h"

#include <unistd.h>

const rf_field cli_timings_options[] = {
    {"file", "FILES", "timings, with commas between several files; - is standard input", false},
    {"gpu", "NAME", "for the rows that name none", false},
    {"kernels", "NAME", "vendor, or rafter (the default where a row has a plan of Rafter's)",
     false},
    {"facts", "FILE", "your own hardware figures", false},
    {"constants", "FILE", "what `rafter fit` wrote, in place of the built-in constants", false},
    {0},
};

/* A file's own name may have a comma. */
static json_t *list_paths(const char *files) {
  if (files && access(files, F_OK) != 0) return rf_split(files, ',');
  json_t *paths = json_array();
  if (files) json_array_append_new(paths, json_string_nocheck(files));
  return paths;
}

static rafter_status configure(const json_t *options, const cli_output *output, const json_t *paths,
                               rf_sampler *sampler) {
  for (size_t i = 0; i < json_array_size(paths); i++)
    RF_TRY(cli_protect_input(output, json_string_value(json_array_get(paths, i))));
  RF_TRY(cli_protect_input(output, rf_get_text(options, "facts")));
  RF_TRY(cli_protect_input(output, rf_get_text(options, "constants")));
  RF_TRY(rf_read_choice(options, "kernels", rf_families, &sampler->family));
  sampler->usual_gpu = rf_get_text(options, "gpu");
  if (json_array_size(paths) == 0 && (sampler->usual_gpu || sampler->family != RF_FAMILIES))
    return RF_INVALID("--gpu and --kernels say what a file's rows were timed on; name the file");
  rf_target *target = NULL;
  return sampler->usual_gpu
             ? rf_sampler_target(sampler, sampler->usual_gpu, RF_VENDOR_KERNELS, &target)
             : RAFTER_OK;
}

rafter_status cli_fill_from_timings(const json_t *options, const cli_output *output,
                                    cli_timings_filler *fill, rf_report *report) {
  rf_facts *facts = NULL;
  rf_sampler sampler = {0};
  json_t *paths = list_paths(rf_get_text(options, "file"));
  rafter_status status = rf_facts_load(rf_get_text(options, "facts"), &facts);
  if (status == RAFTER_OK)
    status = rf_sampler_open(facts, rf_get_text(options, "constants"), &sampler);
  if (status == RAFTER_OK) status = configure(options, output, paths, &sampler);
  if (status == RAFTER_OK) status = fill(options, &sampler, paths, report);
  json_decref(paths);
  rf_sampler_close(&sampler);
  rf_facts_free(facts);
  return status;
}
