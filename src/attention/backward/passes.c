#include "attention/backward/passes.h"

#include <math.h>

static rf_sequence hinted_sequence(const rf_attention_problem *problem, bool owns_keys) {
  const rf_sequence sequence = rf_hinted_sequence(problem);
  return owns_keys ? rf_transposed_sequence(&sequence) : sequence;
}

/* A mask's edges are straight, so a few blocks speak for all. */
rf_streamed_rows rf_streamed_rows_of(const rf_attention_problem *problem, bool owns_keys, int rows,
                                     int tile_rows) {
  enum { SAMPLES = 8 };
  const rf_attention_problem mask = owns_keys ? rf_transposed_windows(problem) : *problem;
  const rf_sequence sequence = hinted_sequence(problem, owns_keys);
  const int64_t blocks = rf_ceil_div(sequence.q_len, rows);
  rf_streamed_rows streamed = {0, 0};
  for (int64_t i = 0; i < SAMPLES && blocks > 0; i++) {
    const int first_row = (int)((2 * i + 1) * blocks / SAMPLES / 2) * rows;
    const rf_key_tiles tiles = rf_visible_tiles(&mask, &sequence, first_row, rows, tile_rows);
    const double count = (double)(tiles.end - tiles.begin) * tile_rows;
    streamed.mean += count / SAMPLES;
    streamed.most = fmax(streamed.most, count);
  }
  return streamed;
}

double rf_own_blocks(const rf_attention_problem *problem, bool owns_keys, int rows) {
  const int64_t hinted =
      problem->batch * rf_ceil_div(hinted_sequence(problem, owns_keys).q_len, rows);
  return (double)rf_min(hinted, rf_own_slots(problem, owns_keys, rows)) *
         (owns_keys ? problem->kv_heads : problem->heads);
}
