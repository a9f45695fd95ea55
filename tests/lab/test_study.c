/* The report and the reader of models, where the sanitizers see them. tests/cli has the rest. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lab/document/render.h"
#include "lab/document/scale.h"
#include "lab/llm/llm.h"
#include "lab/study/study.h"
#include "support/test.h"

/* Each kind of layer once, with experts in FP8 and the rest excluded by each kind of pattern. */
static const char hybrid[] =
    "{\"model_type\": \"nemotron_h\", \"hybrid_override_pattern\": \"M*E-?\", \"hidden_size\": 64,"
    " \"vocab_size\": 100, \"intermediate_size\": 32, \"num_attention_heads\": 2, \"head_dim\": 32,"
    " \"mamba_num_heads\": 4, \"mamba_head_dim\": 8, \"ssm_state_size\": 16, \"n_groups\": 1,"
    " \"num_key_value_heads\": 2, \"moe_intermediate_size\": 32,"
    " \"n_routed_experts\": 4, \"num_experts_per_tok\": 2, \"limit\": Infinity,"
    " \"quantization_config\": {\"quant_method\": \"fp8\", \"ignore\":"
    " [\"backbone.layers.0\", \"*.layers.1.*\", \"re:.*(?:layers)\\\\.3\"]}}";

static char config_path[] = "/tmp/rafter-config-XXXXXX";

static int write_config(void **state) {
  const int file = mkstemp(config_path);
  const bool is_written = file >= 0 && write(file, hybrid, strlen(hybrid)) > 0;
  return file >= 0 && close(file) == 0 && is_written ? 0 : -1;
}

static int remove_config(void **state) { return remove(config_path); }

static void a_hybrid_model_adds_up(void **state) {
  rf_llm_files files = rf_find_llm_files(config_path);
  files.quantization[0] = '\0';
  rf_llm *llm = NULL;
  assert_ok(rf_read_llm(&files, NULL, &llm));
  const int mamba = (32 + 64 + 4) * 64 + 64 * 5 + 3 * 4 + 32 + 64 * 32;
  const int experts = 4 * 2 * 32 * 64;
  const int rest = 4 * 64 * 64 + 4 * 64 + 2 * 32 * 64 + 2 * 100 * 64 + 6 * 64;
  assert_int_equal(llround(llm->parameters), mamba + experts + rest);
  assert_int_equal(llround(llm->weight_bytes), 2 * mamba + experts + 2 * rest);
  assert_int_equal(llround(llm->cached_values), 2 * 2 * 32);
  rf_llm_free(llm);
}

static void an_axis_holds_its_range_with_round_ticks(void **state) {
  static const double ranges[][2] = {{1, 1}, {0.03, 400}, {17, 19}, {1e-18, 1e18}, {8, 256}};
  for (int base = 0; base <= 10; base += base ? 8 : 2)
    for (int i = 0; i < RF_COUNT(ranges); i++) {
      const rf_axis axis = {.log_base = base};
      const rf_scale scale = rf_make_scale(&axis, ranges[i][0], ranges[i][1]);
      assert_true(rf_place(&scale, ranges[i][0]) >= 0 && rf_place(&scale, ranges[i][1]) <= 1);
      assert_in_range(scale.tick_count, 2, 8);
    }
  assert_string_equal(rf_tick_text(&(rf_axis){.log_base = 2}, 16384).text, "16k");
  assert_string_equal(rf_tick_text(&(rf_axis){.is_bytes = true}, 1 << 26).text, "64 MiB");
}

static void every_form_of_the_report_has_the_model(void **state) {
  rf_platforms *platforms = NULL;
  rf_selection gpus = {0};
  rf_document *document = calloc(1, sizeof *document);
  assert_ok(rf_platforms_load(NULL, RF_VENDOR_KERNELS, &platforms));
  assert_ok(rf_select_platforms(platforms, "h100,b200,gb10", &gpus));
  assert_ok(rf_write_study(platforms, &gpus, &(rf_study_files){.model = config_path}, document));
  for (int form = 0; form < 4; form++) {
    char *text = NULL;
    size_t length = 0;
    FILE *file = open_memstream(&text, &length);
    if (form == 0) rf_print_html(document, file);
    if (form == 1) rf_print_prose(document, RF_MARKDOWN, true, file);
    if (form >= 2) rf_print_figures(document, form == 2 ? RF_CSV : RF_JSON, file);
    fclose(file);
    assert_non_null(strstr(text, "layer type ?"));
    free(text);
  }
  rf_document_clear(document);
  free(document);
  rf_platforms_free(platforms);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_hybrid_model_adds_up),
      cmocka_unit_test(an_axis_holds_its_range_with_round_ticks),
      cmocka_unit_test(every_form_of_the_report_has_the_model),
  };
  return cmocka_run_group_tests(tests, write_config, remove_config);
}
