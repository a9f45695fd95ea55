/* The kernels of Blackwell's probes, as the host sees them. None of them has been run. */
#pragma once

#include "core/gpu.h"
#include "lab/probes/kernels.h"

RF_BEGIN_C

/* Wraps each call into a file that only a build with Blackwell's kernels has. */
#ifdef RAFTER_WITH_BLACKWELL
#define RF_WITH_BLACKWELL(call) (call)
#else
#define RF_WITH_BLACKWELL(call)                                                                    \
  ((void)sizeof(call),                                                                             \
   RF_FAIL(RAFTER_UNSUPPORTED_HARDWARE, "it needs a build with -DRAFTER_BLACKWELL=ON"))
#endif

/* The toolkit's wrappers of tcgen05 compile for this chip alone. */
static inline rafter_status rf_require_tcgen05(const rf_gpu *gpu) {
  if (gpu->capability == 100) return RAFTER_OK;
  return RF_FAIL(RAFTER_UNSUPPORTED_HARDWARE,
                 "it needs compute capability 10.0 (B100, B200), and %s has %d.%d", gpu->name,
                 gpu->capability / 10, gpu->capability % 10);
}

/* 128 rows of A and 256 of B, of 128 bytes each. */
enum { RF_A_WORDS = 128 * 32, RF_OPERAND_WORDS = RF_A_WORDS + 256 * 32 };

/* The `data` of these loops. */
typedef struct rf_tmem_trial {
  uint32_t operands[RF_OPERAND_WORDS];
  struct rf_tmem_figures {
    uint32_t instruction;         /* From the host: the descriptor of a tcgen05.mma. */
    uint32_t first_word;          /* Of tensor memory, after the loop. */
    float issue_cycles;           /* Of one instruction. */
    float shared_bytes_per_clock; /* Of the loads beside the loop. */
  } figures;
} rf_tmem_trial;

typedef enum rf_tcgen05_kind {
  RF_KIND_F16,
  RF_KIND_TF32,
  RF_KIND_FP8,
  RF_KIND_INT8,
  RF_KIND_NVFP4, /* Its scales are all 1, and its A is in shared memory. */
} rf_tcgen05_kind;

typedef enum rf_tcgen05_mode {
  RF_ISSUE,           /* One at a time, and how long each holds up its thread. */
  RF_ISSUE_TO_RESULT, /* Each is committed and waited for. */
  RF_PIPELINED,
} rf_tcgen05_mode;

enum { RF_TMEM_THREADS = 128 }; /* A warp for each quarter of the lanes. */

/* A first instruction sets the sums, and each one of the loop adds to them. */
rafter_status rf_find_tcgen05(rf_tcgen05_kind kind, int sms, bool a_in_tmem, rf_tcgen05_mode mode,
                              rf_loop_launch *launch);

typedef enum rf_tmem_move { RF_TMEM_LOAD, RF_TMEM_STORE, RF_TMEM_COPY, RF_TMEM_IDLE } rf_tmem_move;

/* One instruction moves this much, but a load or a store that is waited for moves one column. */
enum { RF_TMEM_MOVE_BYTES = 4096, RF_TMEM_COLUMN_BYTES = 128 };

/* A loop's last RF_BESIDE_THREADS threads load from shared memory if `beside`, and else rest. The
 * first word of the operands is what is moved, and ends up as the first word. */
enum { RF_BESIDE_THREADS = 256, RF_MOST_MOVING_THREADS = 256 };
rafter_status rf_find_tmem_mover(rf_tmem_move move, bool one_at_a_time, bool beside,
                                 rf_loop_launch *launch);

/* sm_120's mma.sync with block scales. */
rafter_status rf_list_block_scaled_mma(const rf_mma **list, int *count);

RF_END_C
