#include "lab/explain/analysis.h"

enum { SCHEDULES_SHOWN = 6 };

static const rf_column times[] = {
    RF_CASE_COLUMNS,
    {.key = "q_len"},
    {.key = "kv_len"},
    RF_TIME_COLUMNS,
    {"plan", "kernel", RF_PLAIN},
    {.key = "schedule"},
    {0},
};

static const rf_column stages[] = {
    RF_CASE_COLUMNS,
    {"stage", "stage", RF_PLAIN},
    {"gflops", "GFLOP", RF_FIGURES},
    {"memory_mb", "memory MB", RF_FIGURES},
    {"l2_mb", "L2 MB", RF_FIGURES},
    {"shared_mb", "shared MB", RF_FIGURES},
    {"tmem_mb", "TMEM MB", RF_FIGURES},
    {"cycles", "cycles a tile", RF_FIGURES},
    {0},
};

/* clang-format off */
#define DESIGN_COLUMNS(title) \
    RF_CASE_COLUMNS, {"name", title, RF_PLAIN}, {"tile", "tile", RF_PLAIN}, \
    {"warpgroups", "warpgroups", RF_PLAIN}, {"stages", "stages", RF_PLAIN}, \
    {"cycles", "cycles for 128 × 128", RF_FIGURES}, {"speed", "speed", RF_RATIO}, \
    {"limit", "limit", RF_PLAIN}
/* clang-format on */

static const rf_column schedules[] = {DESIGN_COLUMNS("schedule"), {0}};
static const rf_column variants[] = {DESIGN_COLUMNS("with one change"), {0}};

static void add_stage(json_t *row, const rf_attention_stage *stage) {
  rf_set_text(row, "stage", "%s", stage->name);
  rf_set_number(row, "gflops", stage->flops / 1e9);
  rf_set_number(row, "memory_mb", stage->memory_bytes / 1e6);
  rf_set_number(row, "l2_mb", stage->l2_bytes / 1e6);
  rf_set_number(row, "shared_mb", stage->shared_bytes / 1e6);
  rf_set_number(row, "tmem_mb", stage->tmem_bytes / 1e6);
  rf_set_number(row, "cycles", stage->cycles);
}

static void add_design(json_t *row, const rf_attention_design *design,
                       const rf_attention_design *best) {
  rf_set_text(row, "name", "%s", design->name);
  rf_set_text(row, "tile", "%dx%d", design->tile_q, design->tile_k);
  rf_set_integer(row, "warpgroups", design->warpgroups);
  rf_set_integer(row, "stages", design->stages);
  rf_set_number(row, "cycles", design->cycles);
  rf_set_number(row, "speed", best->cycles / design->cycles);
  rf_set_text(row, "limit", "%s", rf_choice_name(rf_resources, (int)design->limit));
}

static void advise(json_t *row, const rf_attention_shape *shape,
                   const rf_attention_explanation *e) {
  switch (e->prediction.limit) {
  case RF_BY_LATENCY:
    rf_advise(row, "Launch and latency are the limit: put more sequences in a call.");
    return;
  case RF_BY_MEMORY:
    rf_advise(row, "Memory is the limit: %s would read less.",
              shape->cache == RF_FP8 ? "only fewer KV heads or a window" : "an FP8 cache");
    return;
  case RF_BY_SOFTMAX:
    rf_advise(row, "The softmax is the limit, so faster products gain little.");
    break;
  case RF_BY_TENSOR: rf_advise(row, "The tensor cores are the limit."); break;
  default: rf_advise(row, "Feeding keys and values is the limit: use taller tiles of queries.");
  }
  if (!e->schedule_count) return;
  const rf_attention_design *best = &e->schedules[0];
  rf_advise(row, "The best schedule is \"%s\", on tiles of %dx%d.", best->name, best->tile_q,
            best->tile_k);
  for (int i = 0; i < e->variant_count; i++)
    if (e->variants[i].cycles < best->cycles) best = &e->variants[i];
  if (best != &e->schedules[0])
    rf_advise(row, "The change that speeds its main loop most is \"%s\": %.2fx.", best->name,
              e->schedules[0].cycles / best->cycles);
}

static rafter_status add(const rf_platform *platform, const json_t *record, rf_report *report) {
  rf_shape shape = {.op = RF_ATTENTION_MODEL};
  rf_attention_explanation e;
  RF_TRY(rf_read_attention_shape(record, &shape.attention));
  RF_TRY(rf_explain_attention(&platform->target, &shape.attention, &e));
  json_t *row = rf_add_shape(report->results, platform, &shape);
  rf_set_integer(row, "q_len", shape.attention.q_len);
  rf_set_integer(row, "kv_len", shape.attention.kv_len);
  rf_set_prediction(row, &e.prediction);
  rf_set_text(row, "plan", "%s", e.plan);
  if (e.schedule_count) rf_set_text(row, "schedule", "%s", e.schedules[0].name);
  advise(row, &shape.attention, &e);
  for (int i = 0; i < RF_ATTENTION_STAGES; i++)
    add_stage(rf_add_shape(rf_appendix_rows(report, "stages"), platform, &shape), &e.stages[i]);
  for (int i = 0; i < rf_min(e.schedule_count, SCHEDULES_SHOWN); i++)
    add_design(rf_add_shape(rf_appendix_rows(report, "schedules"), platform, &shape),
               &e.schedules[i], e.schedules);
  for (int i = 0; i < e.variant_count; i++)
    add_design(rf_add_shape(rf_appendix_rows(report, "variants"), platform, &shape), &e.variants[i],
               e.schedules);
  rf_note_assumptions(report, platform, RF_ATTENTION_MODEL);
  return RAFTER_OK;
}

const rf_analysis rf_attention_analysis = {
    .name = "attention",
    .about = "Attention's forward pass: its stages, their best schedule, and what moves the limit.",
    .examples =
        "  rafter predict attention --gpu h100,b200 --heads 32 --head-dim 128 --q-len 4096\n"
        "  rafter predict attention --heads 32 --kv-heads 8 --head-dim 128 --q-len 1 \\\n"
        "    --kv-len 8192 --batch 64 --kv-dtype bf16,fp8\n",
    .fields = rf_attention_shape_fields,
    .usual_sizes = "{\"heads\": \"32\", \"head_dim\": \"128\", \"q_len\": \"4096\"}",
    .tables = (const rf_appendix[]){{"results", times},
                                    {"results", rf_resource_columns},
                                    {"stages", stages},
                                    {"schedules", schedules},
                                    {"variants", variants},
                                    {0}},
    .add = add,
};
