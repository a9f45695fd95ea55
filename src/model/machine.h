/* What a GPU's units can do: the arithmetic that every operator's cost is built from. */
#pragma once

#include "core/gpu.h"
#include "model/calibration.h"

RF_BEGIN_C

/* Dense 16-bit FLOPs of one SM's tensor cores in a clock, with FP32 accumulation. */
double rf_tensor_flops_per_clock(const rf_gpu *gpu);

/* The clock that the SMs hold with the tensor cores busy, which is below their highest. */
double rf_loaded_clock_hz(const rf_gpu *gpu);

/* The rate of a long read from device memory. */
double rf_memory_bytes_per_us(const rf_gpu *gpu);

/* Cycles of one pipelined m64nNk16 wgmma: the larger of its arithmetic and its feed from shared
 * memory. */
double rf_wgmma_cycles(const rf_gpu *gpu, int n, bool a_in_registers);

/* The same for a tcgen05.mma, which is 32 bytes deep in any precision. Each of the `sms` (one or
 * two) holds its share of the M rows and of B. A that is not in shared memory is in TMEM. */
double rf_tcgen05_cycles(int m, int n, int sms, bool a_in_shared);

/* From the issue of a lone one until its result can be read. */
double rf_tcgen05_latency_cycles(int m, int n, int sms, bool a_in_shared);

/* Cycles that one SM spends on one m16n8k16 mma.sync, with all four tensor cores at work. */
double rf_mma_sync_cycles(const rf_gpu *gpu);

/* The time of two resources that work side by side. Queues between them are finite, so it
 * exceeds the larger when the two are close. */
double rf_overlapped(double a, double b);

/* The least time for `flops` of 16-bit tensor arithmetic and `bytes` of device memory traffic. */
double rf_roofline_us(const rf_gpu *gpu, double flops, double bytes);

/* The gap between two kernels of a graph, in which neither does useful work. */
#define RF_LAUNCH_US 1.05

RF_END_C
