#include <inttypes.h>

#include "lab/explain/analysis.h"
#include "lab/predict/all_to_all.h"

enum { MOST_GPUS = 1 << 16, MOST_CHUNKS = 1024 };

static const rf_field spread_fields[] = {
    {"gpus", "SIZE", "GPUs that share the experts, each with --tokens of its own (1)", false},
    {"chunks", "SIZE", "pieces of the tokens, to overlap exchanges with experts (the best)", false},
    RF_FABRIC_FIELDS,
    {0},
};

static const rf_column times[] = {RF_CASE_COLUMNS, {.key = "tokens"}, RF_TIME_COLUMNS, {0}};

static const rf_column steps[] = {
    RF_CASE_COLUMNS,
    {"experts_touched", "experts touched", RF_FIGURES},
    {"mean_rows", "rows each", RF_FIGURES},
    {"most_rows", "at most", RF_FIGURES},
    {"routing_us", "routing µs", RF_FIGURES},
    {"gate_up_us", "gate and up µs", RF_FIGURES},
    {"down_us", "down µs", RF_FIGURES},
    {"shared_expert_us", "shared expert µs", RF_FIGURES},
    {"combine_us", "combine µs", RF_FIGURES},
    {0},
};

static const rf_column layouts[] = {
    RF_CASE_COLUMNS,
    {"padded_us", "padded µs", RF_FIGURES},
    {"padded_rows", "rows", RF_FIGURES},
    {"packed_us", "packed µs", RF_FIGURES},
    {"packed_rows", "rows", RF_FIGURES},
    {"block_sparse_us", "block-sparse µs", RF_FIGURES},
    {"block_sparse_rows", "rows", RF_FIGURES},
    {0},
};

static const rf_column exchanges[] = {
    RF_CASE_COLUMNS,
    {"gpus", "GPUs", RF_PLAIN},
    {"link_mb", "MB in domain", RF_FIGURES},
    {"network_mb", "MB beyond", RF_FIGURES},
    {"all_to_all_us", "two all-to-alls µs", RF_FIGURES},
    {"experts_us", "experts µs", RF_FIGURES},
    {"serial_us", "in turn µs", RF_FIGURES},
    {"overlapped_us", "overlapped µs", RF_FIGURES},
    {"chunks", "chunks", RF_PLAIN},
    {"overlap_gain", "gain", RF_RATIO},
    {0},
};

static void set_layer(json_t *row, const rf_moe_explanation *e) {
  static const char *const keys[RF_MOE_LAYOUTS][2] = {
      [RF_MOE_PADDED] = {"padded_us", "padded_rows"},
      [RF_MOE_PACKED] = {"packed_us", "packed_rows"},
      [RF_MOE_BLOCK_SPARSE] = {"block_sparse_us", "block_sparse_rows"}};
  rf_set_prediction(row, &e->prediction);
  rf_set_number(row, "experts_touched", e->experts_touched);
  rf_set_number(row, "mean_rows", e->mean_rows);
  rf_set_number(row, "most_rows", e->most_rows);
  rf_set_number(row, "routing_us", e->routing_us);
  rf_set_number(row, "gate_up_us", e->gate_up_us);
  rf_set_number(row, "down_us", e->down_us);
  if (e->shared_us > 0) rf_set_number(row, "shared_expert_us", e->shared_us);
  rf_set_number(row, "combine_us", e->combine_us);
  for (int layout = 0; layout < RF_MOE_LAYOUTS; layout++) {
    rf_set_number(row, keys[layout][0], e->layouts[layout].us);
    rf_set_number(row, keys[layout][1], e->layouts[layout].rows);
  }
}

static void advise(json_t *row, const rf_moe_shape *shape, const rf_moe_explanation *e) {
  if (e->prediction.limit == RF_BY_MEMORY)
    rf_advise(row, "Reading %.0f of %" PRId64 " experts is the limit: %s.", e->experts_touched,
              shape->experts,
              rf_is_fp4(shape->weights) ? "more tokens would share each reading"
                                        : "narrower weights would gain in proportion");
  else if (e->prediction.limit == RF_BY_LATENCY)
    rf_advise(row, "Launch and latency are the limit: put more tokens in a call.");
  else
    rf_advise(row, "The products are the limit, at %.0f rows an expert.", e->mean_rows);
  const double packed = e->layouts[RF_MOE_PACKED].us;
  rf_advise(row, "Padding takes %.2fx the time of packing, and blocks of 128 take %.2fx.",
            e->layouts[RF_MOE_PADDED].us / packed, e->layouts[RF_MOE_BLOCK_SPARSE].us / packed);
}

/* The case's time becomes that of the whole layer, exchanges included. */
static void set_exchange(json_t *row, const rf_all_to_all *x, const rf_fabric *fabric) {
  const bool overlaps = x->overlapped_us < x->serial_us;
  const double us = overlaps ? x->overlapped_us : x->serial_us;
  const double dilution = rf_get_number(row, "predicted_us") / us;
  static const char *const rates[] = {"tflops", "gb_per_s", "roofline_share"};
  for (int i = 0; i < RF_COUNT(rates); i++)
    rf_set_number(row, rates[i], rf_get_number(row, rates[i]) * dilution);
  rf_set_number(row, "predicted_us", us);
  if (2 * x->exchange_us > x->experts_us) rf_set_text(row, "limit", "all-to-all");
  rf_set_number(row, "link_mb", x->link_bytes / 1e6);
  rf_set_number(row, "network_mb", x->network_bytes / 1e6);
  rf_set_number(row, "all_to_all_us", 2 * x->exchange_us);
  rf_set_number(row, "experts_us", x->experts_us);
  rf_set_number(row, "serial_us", x->serial_us);
  rf_set_number(row, "overlapped_us", x->overlapped_us);
  rf_set_integer(row, "chunks", x->chunks);
  rf_set_number(row, "overlap_gain", x->serial_us / x->overlapped_us);
  rf_advise(row, "The all-to-alls are %.0f%% of the time without overlap.",
            200 * x->exchange_us / x->serial_us);
  if (overlaps)
    rf_advise(row, "%" PRId64 " chunks gain %.2fx.", x->chunks, x->serial_us / x->overlapped_us);
  else
    rf_advise(row, "Chunks gain nothing, since each pays the latency and reads the weights again.");
  if (x->network_bytes > 0)
    rf_advise(row, "Staying within %" PRId64 " GPUs would avoid the network.", fabric->domain);
}

static rafter_status add(const rf_platform *platform, const json_t *record, rf_report *report) {
  rf_shape shape = {.op = RF_MOE_MODEL};
  rf_fabric fabric = platform->fabric;
  int64_t gpus = 1;
  int64_t chunks = 0;
  RF_TRY(rf_read_moe_shape(record, &shape.moe));
  RF_TRY(rf_read_fabric(record, &fabric));
  RF_TRY(rf_read_integer(record, "gpus", 1, MOST_GPUS, &gpus));
  RF_TRY(rf_read_integer(record, "chunks", 1, MOST_CHUNKS, &chunks));
  rf_moe_shape own = shape.moe;
  rf_all_to_all exchange = {0};
  if (gpus > 1) {
    RF_TRY(rf_predict_all_to_all(&platform->target, &fabric, &shape.moe, gpus, chunks, &exchange));
    own = rf_share_of_experts(&shape.moe, shape.moe.tokens * gpus, gpus);
    own.shared = 0;
  }
  rf_moe_explanation explanation;
  RF_TRY(rf_explain_moe(&platform->target, &own, &explanation));
  json_t *row = rf_add_shape(report->results, platform, &shape);
  rf_set_integer(row, "tokens", shape.moe.tokens);
  set_layer(row, &explanation);
  rf_note_assumptions(report, platform, RF_MOE_MODEL);
  if (gpus == 1) {
    advise(row, &own, &explanation);
    return RAFTER_OK;
  }
  rf_set_text(row, "shape", "%s on %" PRId64, rf_describe_sizes(&shape).text, gpus);
  rf_set_integer(row, "gpus", gpus);
  set_exchange(row, &exchange, &fabric);
  rf_note_fabric(report, platform, &fabric, gpus);
  return RAFTER_OK;
}

const rf_analysis rf_moe_analysis = {
    .name = "moe",
    .about = "A mixture-of-experts layer: experts touched, layouts, and all-to-all between GPUs.",
    .examples = "  rafter predict moe --tokens 32,4096 --experts 128 --top-k 8 --hidden 2048 \\\n"
                "    --intermediate 768\n"
                "  rafter predict moe --gpu h100,gb200 --gpus 8,72,144 --dtype fp8\n",
    .fields = rf_moe_shape_fields,
    .more_fields = spread_fields,
    .usual_sizes = "{\"tokens\": \"4096\", \"experts\": \"256\", \"top_k\": \"8\", "
                   "\"hidden\": \"7168\", \"intermediate\": \"2048\"}",
    .tables = (const rf_appendix[]){{"results", times},
                                    {"results", steps},
                                    {"results", layouts},
                                    {"results", exchanges},
                                    {0}},
    .add = add,
};
