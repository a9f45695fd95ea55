#include "lab/probes/tmem_trial.h"

#include "lab/data/memory.h"

rafter_status rf_make_trial(const rf_rig *rig, uint32_t word, uint32_t instruction, rf_loop *loop) {
  rf_tmem_trial *trial = NULL;
  RF_TRY(rf_arena_take(rig->host, "trial", sizeof *trial, &trial));
  RF_TRY(rf_arena_take(rig->memory, "trial", sizeof *trial, &loop->data));
  for (int i = 0; i < RF_OPERAND_WORDS; i++) trial->operands[i] = word;
  trial->figures = (struct rf_tmem_figures){.instruction = instruction};
  return rf_copy(rig->device, loop->data, rf_host, trial, sizeof *trial);
}

rafter_status rf_read_trial(const rf_rig *rig, const rf_loop *loop,
                            struct rf_tmem_figures *figures) {
  const rf_tmem_trial *trial = loop->data;
  return rf_copy(rf_host, figures, rig->device, &trial->figures, sizeof *figures);
}
