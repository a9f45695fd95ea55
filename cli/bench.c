/* rafter bench */
#include "cli/bench.h"

#include <string.h>

#include "lab/bench/run.h"
#include "lab/data/memory.h"
#include "lab/report/bench_rows.h"
#include "lab/report/environment.h"

#define USUAL_BUDGET_MS 30.0
#define SWEEP_BUDGET_MS 8.0

/* From GEMM_ONLY_OPTIONS on, the list serves every operator. */
enum { GEMM_ONLY_OPTIONS = 3 };
static const rf_field run_options[] = {
    {"weights", "PATH", "time each linear layer of a safetensors model, with M = 16 or --m", false},
    {"layers", "PATTERNS", "only the layers whose names match, with * and ?", false},
    {"baseline", "NAMES", "cuBLAS in bf16, in fp8, or none (bf16, and fp8 too in mode fp8)", false},
    {"preset", "NAMES", "the cases of presets (speed, unless sizes are given)", false},
    {"shapes", "FILE", "the cases of a CSV file, with the options above as its columns", false},
    {"backend", "NAME", "cpu, sm80, sm90, sm100 or sm120 ($RAFTER_BACKEND, or the best there is)",
     false},
    {"plan", "PATTERNS", "time the plans whose names match, and not the planner's pick", false},
    {"sweep", NULL, "time the pick beside all other plans, or those that match --plan", false},
    {"top", "COUNT", "sweep only this many plans, with the best predictions", false},
    {"budget_ms", "NUMBER", "time for each plan and baseline (30, or 8 in a sweep)", false},
    {"seed", "NUMBER", "for the data and the neighbours (1)", false},
    {0},
};

static const cli_command commands[] = {
    [RF_OP_GEMM] =
        {.name = "bench gemm",
         .about = "Times matrix products, in turn with cuBLAS, and checks their results.",
         .examples = "  rafter bench gemm\n"
                     "  rafter bench gemm --m 1,16,128 --n 4096 --k 7168 --sweep --top 5\n"
                     "  rafter bench gemm --weights model.safetensors --layers '*.layers.0.*'\n"},
    [RF_OP_ATTENTION] =
        {.name = "bench attention",
         .about = "Times attention's forward pass, and checks its results.",
         .examples =
             "  rafter bench attention --preset hopper-h100\n"
             "  rafter bench attention --heads 32 --head-dim 128 --q-len 4096 --causal 0,1\n"
             "  rafter bench attention --preset decode --kv-dtype bf16,fp8 --sweep\n"},
    [RF_OP_MOE] =
        {.name = "bench moe",
         .about = "Times a mixture-of-experts layer, router included, and checks its results.",
         .examples = "  rafter bench moe --preset hopper-h100\n"
                     "  rafter bench moe --preset decode --expert-format dense,fp8,nvfp4 --steps\n"
                     "  rafter bench moe --tokens 9 --experts 8 --top-k 2 --hidden 512 "
                     "--intermediate 256\n"},
    [RF_OP_ATTENTION_BACKWARD] =
        {.name = "bench attention-backward",
         .about = "Times attention's backward pass, and checks its gradients.",
         .examples = "  rafter bench attention-backward --deterministic 0,1\n"
                     "  rafter bench attention-backward --heads 32 --head-dim 128 --q-len 4096\n"},
    [RF_OP_MOE_BACKWARD] =
        {.name = "bench moe-backward",
         .about = "Times the mixture-of-experts layer's backward pass, and checks its gradients.",
         .examples = "  rafter bench moe-backward --routing uniform,skewed\n"
                     "  rafter bench moe-backward --tokens 9 --experts 8 --top-k 2 --hidden 512 "
                     "--intermediate 256\n"},
};

static cli_command describe_command(const rf_benchmark *benchmark) {
  const cli_command *text = &commands[benchmark->op];
  return (cli_command){
      .name = text->name,
      .about = text->about,
      .examples = text->examples,
      .sections =
          {{"Cases (values between commas give every combination, and override a preset or file)",
            benchmark->fields},
           {"Run", run_options + (benchmark->op == RF_OP_GEMM ? 0 : GEMM_ONLY_OPTIONS)},
           {"Profile", cli_profile_options},
           {"Output", cli_output_options}},
      .presets = benchmark->presets,
  };
}

static rafter_status read_baselines(cli_bench_run *run) {
  const rf_peer *peers = run->benchmark->peers;
  const char *list = rf_get_text(run->options, "baseline");
  run->bench.peers[0] = run->bench.like_peer = !list && peers[0].name;
  if (!list || rf_same_name(list, "none")) return RAFTER_OK;
  json_t *names = rf_split(list, ',');
  size_t unknown = json_array_size(names);
  for (size_t i = 0; i < json_array_size(names); i++)
    for (int peer = 0; peer < RF_MAX_PEERS; peer++)
      if (rf_same_name(json_string_value(json_array_get(names, i)), peers[peer].name)) {
        run->bench.peers[peer] = true;
        unknown--;
      }
  json_decref(names);
  return unknown ? rf_refuse_field(run->options, "baseline", "%s, %s, both or none", peers[0].name,
                                   peers[1].name)
                 : RAFTER_OK;
}

static rafter_status open_bench(cli_bench_run *run) {
  const json_t *options = run->options;
  rf_bench *bench = &run->bench;
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  int64_t seed = 1;
  int64_t top = 0;
  RF_TRY(cli_read_backend(rf_get_text(options, "backend"), &backend));
  RF_TRY(rf_read_integer(options, "seed", 0, UINT32_MAX, &seed));
  RF_TRY(rf_read_integer(options, "top", 1, INT32_MAX, &top));
  bench->most_plans = (int)top;
  bench->sweep = top > 0;
  bench->pattern = rf_get_text(options, "plan");
  RF_TRY(rf_read_flag(options, "sweep", &bench->sweep));
  bench->budget_ms = bench->sweep ? SWEEP_BUDGET_MS : USUAL_BUDGET_MS;
  RF_TRY(rf_read_number(options, "budget_ms", 0, 60e3, &bench->budget_ms));
  RF_TRY(read_baselines(run));
  RF_TRY(rf_rig_open(backend, false, &bench->rig));
  bench->rig.seed = (uint64_t)seed;
  return rf_select_backend(bench->rig.context, run->benchmark->op, bench->rig.backend,
                           bench->rig.device, &bench->rig.backend);
}

static void open_libraries(cli_bench_run *run) {
  rf_bench *bench = &run->bench;
  if (rf_is_gpu(bench->rig.device)) {
    bench->nvml = rf_nvml_open(bench->rig.device.index);
    if ((bench->peers[0] || bench->peers[1]) && rf_cublaslt_open(&bench->cublas) != RAFTER_OK)
      rf_add_note(&run->report, "There is no baseline: %s.", rafter_last_error());
  }
  if (bench->cublas.handle) return;
  memset(bench->peers, 0, sizeof bench->peers);
  bench->like_peer = false;
}

static void add_clock_range(const rf_report *report, json_t *environment) {
  int64_t lowest = INT64_MAX;
  int64_t highest = 0;
  for (size_t i = 0; i < json_array_size(report->results); i++) {
    const int64_t mhz = (int64_t)rf_get_number(json_array_get(report->results, i), "clock_mhz");
    if (mhz) lowest = rf_min(lowest, mhz);
    highest = rf_max(highest, mhz);
  }
  if (highest == 0) return;
  json_object_set_new(environment, "clock_under_load_mhz",
                      json_pack("[II]", (json_int_t)lowest, (json_int_t)highest));
  if (lowest == highest)
    rf_add_note(report, "The clock under load was %d MHz.", (int)lowest);
  else
    rf_add_note(report, "The clock under load was %d to %d MHz.", (int)lowest, (int)highest);
}

static void add_provenance(cli_bench_run *run) {
  const rf_bench *bench = &run->bench;
  rf_report *report = &run->report;
  const char *op = rf_operator_name(run->benchmark->op);
  const char *backend = rafter_backend_name(bench->rig.backend);
  json_t *environment = rf_add_environment(report, bench->rig.context, bench->nvml);
  json_object_set_new(report->document, "config",
                      json_pack("{ss sf sI sb sO}", "backend", backend, "budget_ms",
                                bench->budget_ms, "seed", (json_int_t)bench->rig.seed, "sweep",
                                bench->sweep, "cases", run->descriptions));
  if (!rf_is_gpu(bench->rig.device)) {
    rf_set_text(report->document, "title", "%s on the CPU reference", op);
    rf_add_note(report, "No GPU was used. The CPU reference is written for accuracy, and its times "
                        "say nothing of the kernels.");
    return;
  }
  rf_set_text(report->document, "title", "%s on %s, back end %s", op, bench->rig.context->gpu.name,
              backend);
  add_clock_range(report, environment);
  if (bench->cublas.handle) {
    const size_t version = bench->cublas.version();
    rf_set_text(environment, "cublaslt", "%zu.%zu.%zu", version / 10000, version / 100 % 100,
                version % 100);
    rf_add_note(report, "The baseline is cuBLASLt %s on dense operands of the same sizes.",
                rf_get_text(environment, "cublaslt"));
  }
  const char *cuda = rf_get_text(environment, "cuda");
  rf_add_note(report, "Rafter %s, commit %s; driver %s, CUDA %s.", rafter_version(), rf_commit,
              rf_nvml_driver(bench->nvml), cuda ? cuda : "unknown");
}

/* A published preset keeps its raw samples. The time in the name keeps earlier runs' files. */
static void name_preset_json(const cli_bench_run *run, cli_output *output, char *path,
                             size_t capacity) {
  if (output->json_path || output->style == RF_JSON) return;
  snprintf(path, capacity, "rafter-%s-%s.json", run->preset->name,
           rf_get_text(run->report.document, "timestamp"));
  for (char *c = path; (c = strchr(c, ':'));) *c = '-';
  output->json_path = path;
  fprintf(stderr, "The JSON goes to %s\n", path);
}

static rafter_status run_bench(cli_bench_run *run, cli_exit *result) {
  RF_TRY(open_bench(run));
  RF_TRY(cli_gather_cases(run));
  const bool is_published = run->preset && run->preset->is_published;
  cli_output output;
  char json_path[128];
  RF_TRY(cli_read_output(run->options, is_published ? RF_MARKDOWN : RF_TABLE, &output));
  RF_TRY(cli_protect_input(&output, rf_get_text(run->options, "shapes")));
  RF_TRY(cli_protect_input(&output, rf_get_text(run->options, "weights")));
  if (is_published) name_preset_json(run, &output, json_path, sizeof json_path);
  RF_TRY(cli_start_profile(run, &output));
  open_libraries(run);

  int wrong = 0;
  const rafter_status status = rf_run_cases(&run->bench, run->benchmark, run->records,
                                            run->descriptions, stderr, &run->report, &wrong);
  *result = wrong ? CLI_FAILED : cli_exit_for(status);
  if (json_array_size(run->report.results) == 0) return RAFTER_OK;
  add_provenance(run);
  *result = cli_finish(&output, &run->report, cli_finish_profile(run, *result));
  return RAFTER_OK;
}

static cli_exit bench_operator(const rf_benchmark *benchmark, int count, char **arguments) {
  const cli_command command = describe_command(benchmark);
  if (cli_wants_help(count, arguments)) return cli_print_help(&command);
  cli_bench_run run = {.benchmark = benchmark,
                       .options = json_object(),
                       .records = json_array(),
                       .descriptions = json_array(),
                       .report = rf_report_start(command.name)};
  run.report.result_columns[0] = rf_case_columns;
  run.report.result_columns[1] = benchmark->columns;
  run.report.result_columns[2] = rf_measurement_columns;
  run.report.summary_columns = rf_bench_summary_columns;
  json_object_set_new(run.report.document, "preset", json_null());

  cli_exit result = CLI_SUCCESS;
  rafter_status status = cli_parse(&command, count, arguments, run.options);
  if (status == RAFTER_OK) status = run_bench(&run, &result);
  if (status != RAFTER_OK) result = cli_fail(status);

  rafter_checkpoint_close(run.bench.weights);
  rf_timeline_close(&run.timeline);
  rf_cublaslt_close(&run.bench.cublas);
  rf_nvml_close(run.bench.nvml);
  rf_rig_close(&run.bench.rig);
  json_decref(run.report.document);
  json_decref(run.descriptions);
  json_decref(run.records);
  json_decref(run.options);
  return result;
}

/* Whether an argument names one of this operator's published presets. */
static bool names_published_preset(const rf_benchmark *benchmark, int count, char **arguments) {
  for (int i = 0; i < count; i++)
    for (const rf_preset *preset = benchmark->presets; preset->name; preset++)
      if (preset->is_published && strstr(arguments[i], preset->name)) return true;
  return false;
}

cli_exit cli_bench(int count, char **arguments) {
  static const rf_benchmark *const benchmarks[] = {
      &rf_gemm_benchmark, &rf_attention_benchmark, &rf_moe_benchmark,
      &rf_attention_backward_benchmark, &rf_moe_backward_benchmark};
  if (count == 0) {
    cli_exit worst = CLI_SUCCESS;
    for (int i = 0; i < RF_COUNT(benchmarks); i++) {
      if (i) putchar('\n');
      worst = (cli_exit)rf_max(worst, bench_operator(benchmarks[i], 0, arguments));
    }
    return worst;
  }
  for (int i = 0; i < RF_COUNT(benchmarks); i++)
    if (rf_same_name(arguments[0], rf_operator_name(benchmarks[i]->op)))
      return bench_operator(benchmarks[i], count - 1, arguments + 1);
  for (int i = 0; i < RF_COUNT(benchmarks); i++)
    if (arguments[0][0] == '-' && names_published_preset(benchmarks[i], count, arguments))
      return bench_operator(benchmarks[i], count, arguments);
  if (arguments[0][0] == '-' && cli_names_export(count, arguments))
    return cli_bench_export(count, arguments);
  if (!cli_wants_help(count, arguments))
    return cli_fail(RF_INVALID("bench is followed by \"%.80s\"; it must be gemm, attention or moe, "
                               "or either of the last two with -backward, and then the options",
                               arguments[0]));
  printf(
      "Usage: rafter bench [gemm|attention|moe|attention-backward|moe-backward] [OPTIONS]\n\n"
      "Times an operator, or all on their default presets. `rafter bench gemm --help` and\n"
      "the like list the options. `rafter bench --ncu FILE` only reads Nsight Compute's export.\n\n"
      "Example:\n  rafter bench gemm --preset contest --format markdown\n");
  return CLI_SUCCESS;
}
