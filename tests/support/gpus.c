#include "support/gpus.h"

#include <stddef.h>

const rf_gpu test_a100 = {"A100", 80, 108, 166912, 167936, 40 << 20, 1.41e9, 2.039e12, {0}, NULL};
const rf_gpu test_l4 = {"L4", 89, 58, 101376, 102400, 48 << 20, 2.04e9, 0.3e12, {0}, NULL};
const rf_gpu test_h100 = {"H100", 90,      132,
                          232448, 233472,  50 << 20,
                          1.98e9, 3.35e12, {0, 132, 66, 42, 32, 24, 20, 16, 15},
                          NULL};
const rf_gpu test_h20 = {
    "H20", 90, 78, 232448, 233472, 60 << 20, 1.98e9, 4e12, {0, 78, 39, 24, 16, 14, 8, 8, 7}, NULL};
const rf_gpu test_b200 = {"B200", 100, 148, 232448, 233472, 126 << 20, 1.965e9, 7.7e12, {0}, NULL};
const rf_gpu test_rtx5090 = {"RTX 5090", 120,    170,      101376, 102400,
                             96 << 20,   2.41e9, 1.792e12, {0},    NULL};

const test_target test_targets[] = {
    {&test_a100, RAFTER_BACKEND_SM80},    {&test_l4, RAFTER_BACKEND_SM80},
    {&test_h100, RAFTER_BACKEND_SM80},    {&test_b200, RAFTER_BACKEND_SM80},
    {&test_rtx5090, RAFTER_BACKEND_SM80}, {&test_h100, RAFTER_BACKEND_SM90},
    {&test_h20, RAFTER_BACKEND_SM90},
};
const int test_target_count = RF_COUNT(test_targets);
