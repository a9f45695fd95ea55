/* The host's side of an rf_tmem_trial. */
#pragma once

#include "lab/probes/blackwell.h"
#include "lab/probes/sample.h"

/* Gives a loop a trial, all of whose operands are `word`. */
rafter_status rf_make_trial(const rf_rig *rig, uint32_t word, uint32_t instruction, rf_loop *loop);

/* What the loop's latest launch left. */
rafter_status rf_read_trial(const rf_rig *rig, const rf_loop *loop,
                            struct rf_tmem_figures *figures);
