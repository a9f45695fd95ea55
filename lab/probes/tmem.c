/* The latency and bandwidth of tensor memory, alone and beside loads from shared memory. */
#include "lab/probes/tmem_trial.h"

enum { WARP_THREADS = 32, MOVED_WORD = 0x5A3C96E1 };

typedef struct trial {
  rf_tmem_move move;
  bool one_at_a_time;
  int warps;
} trial;

static const trial trials[] = {
    {RF_TMEM_LOAD, true, 1},   {RF_TMEM_LOAD, false, 1},  {RF_TMEM_LOAD, false, 4},
    {RF_TMEM_LOAD, false, 8},  {RF_TMEM_STORE, true, 1},  {RF_TMEM_STORE, false, 1},
    {RF_TMEM_STORE, false, 4}, {RF_TMEM_STORE, false, 8}, {RF_TMEM_COPY, true, 1},
    {RF_TMEM_COPY, false, 1},  {RF_TMEM_IDLE, false, 1},
};

static const char *const move_names[] = {[RF_TMEM_LOAD] = "load",
                                         [RF_TMEM_STORE] = "store",
                                         [RF_TMEM_COPY] = "copy",
                                         [RF_TMEM_IDLE] = "none"};

static void add_figures(rf_probing *probing, const trial *t, bool beside, const rf_sample *sample,
                        json_t *row) {
  const int bytes =
      t->one_at_a_time && t->move != RF_TMEM_COPY ? RF_TMEM_COLUMN_BYTES : RF_TMEM_MOVE_BYTES;
  rf_set_integer(row, "warps", t->warps);
  rf_set_integer(row, "bytes", bytes);
  rf_set_number(row, "cycles", sample->cycles / t->warps);
  rf_set_number(row, "ns", sample->ns / t->warps);
  rf_set_number(row, "bytes_per_sm_clock", bytes * t->warps / sample->cycles);
  rf_set_number(row, "tb_per_s_per_sm", bytes * t->warps / sample->ns / 1e3);
  if (t->one_at_a_time && !beside)
    rf_add_headline(probing, row, "cycles", "cycles",
                    rf_json_text("one %s, waited for", move_names[t->move]));
  else if (!t->one_at_a_time && (t->warps == 8 || t->move == RF_TMEM_COPY))
    rf_add_headline(
        probing, row, "bytes_per_sm_clock", "B/clock",
        rf_json_text("%s, one SM%s", move_names[t->move], beside ? ", beside shared loads" : ""));
}

static rafter_status time_trial(rf_probing *probing, const trial *t, bool beside) {
  rf_loop loop = {.blocks = 1, .threads = t->warps * WARP_THREADS + RF_BESIDE_THREADS};
  rf_loop_launch launch = NULL;
  rf_sample sample;
  struct rf_tmem_figures figures;
  RF_TRY(RF_WITH_BLACKWELL(rf_find_tmem_mover(t->move, t->one_at_a_time, beside, &launch)));
  RF_TRY(rf_make_trial(probing->rig, MOVED_WORD, 0, &loop));
  RF_TRY(rf_sample_loop(probing, launch, loop, &sample));
  RF_TRY(rf_read_trial(probing->rig, &loop, &figures));
  if (figures.first_word != MOVED_WORD)
    return RF_FAIL(RAFTER_CUDA_ERROR, "after the %s loop, tensor memory holds %#x and not %#x",
                   move_names[t->move], figures.first_word, MOVED_WORD);
  json_t *row = rf_add_sample_row(probing, &sample);
  rf_set_text(row, "operation", "%s", move_names[t->move]);
  rf_set_text(row, "beside", "%s", beside ? "shared_loads" : "nothing");
  rf_set_text(row, "mode", "%s", t->one_at_a_time ? "latency" : "bandwidth");
  rf_set_integer(row, "sms", loop.blocks);
  if (beside) rf_set_number(row, "shared_bytes_per_sm_clock", figures.shared_bytes_per_clock);
  if (t->move != RF_TMEM_IDLE) add_figures(probing, t, beside, &sample, row);
  return RAFTER_OK;
}

static rafter_status probe_tmem(rf_probing *probing) {
  RF_TRY(rf_require_tcgen05(probing->gpu));
  for (int i = 0; i < RF_COUNT(trials); i++) {
    rf_show_progress(probing, i, RF_COUNT(trials));
    if (trials[i].move != RF_TMEM_IDLE) RF_TRY(time_trial(probing, &trials[i], false));
    RF_TRY(time_trial(probing, &trials[i], true));
  }
  return RAFTER_OK;
}

static const rf_column trial_columns[] = {{.key = "operation"},
                                          {.key = "beside"},
                                          {.key = "mode"},
                                          {.key = "warps"},
                                          {.key = "bytes"},
                                          {.key = "sms"},
                                          {0}};
static const rf_column result_columns[] = {{.key = "cycles"},
                                           {.key = "ns"},
                                           {.key = "bytes_per_sm_clock"},
                                           {.key = "tb_per_s_per_sm"},
                                           {.key = "shared_bytes_per_sm_clock"},
                                           {0}};

const rf_probe rf_tmem_probe = {"tmem_bw",
                                "tensor memory, alone and beside shared memory (never run)",
                                {trial_columns, result_columns, rf_sample_columns},
                                probe_tmem};
