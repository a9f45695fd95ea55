#include "model/machine.h"

#include <math.h>
#include <string.h>

/* An H100 SXM reads 3.22 of its 3.35 TB/s, and is rated at 1.83 of its 1.98 GHz on tensor work. */
#define MEMORY_EFFICIENCY 0.96
#define LOADED_CLOCK_SHARE 0.924

/* What two SMs lose in each instruction that waits for operands, as they keep in step. */
#define TCGEN05_PAIR_CYCLES 1.2
/* From issue to the barrier's signal, beyond the work itself; and what reaching a second SM adds.
 */
#define TCGEN05_PIPELINE_CYCLES 104.0
#define TCGEN05_PAIR_SIGNAL_CYCLES 34.0

enum { SHARED_BYTES_PER_CLOCK = 128, WGMMA_REGISTER_FLOOR_CYCLES = 13 };

static bool is_h20(const rf_gpu *gpu) {
  const char *found = strstr(gpu->name, "H20");
  return found && found[3] != '0';
}

double rf_tensor_flops_per_clock(const rf_gpu *gpu) {
  if (gpu->calibration) return gpu->calibration->tensor_flops_per_clock;
  switch (gpu->capability) {
  case 80: return 2048;
  case 90: return is_h20(gpu) ? 1024 : 4096;
  case 100:
  case 103: return 8192;
  default: return 1024; /* The workstation chips. GeForce halves this with FP32 accumulation. */
  }
}

double rf_loaded_clock_hz(const rf_gpu *gpu) {
  return gpu->calibration ? gpu->calibration->loaded_clock_hz : gpu->clock_hz * LOADED_CLOCK_SHARE;
}

double rf_memory_bytes_per_us(const rf_gpu *gpu) {
  const double share = gpu->calibration ? gpu->calibration->memory_share : MEMORY_EFFICIENCY;
  return gpu->memory_bytes_per_second * share * 1e-6;
}

double rf_wgmma_cycles(const rf_gpu *gpu, int n, bool a_in_registers) {
  const double compute = 2.0 * 64 * n * 16 / rf_tensor_flops_per_clock(gpu);
  const double feed = ((a_in_registers ? 0 : 64) + n) * 32.0 / SHARED_BYTES_PER_CLOCK;
  return fmax(fmax(compute, feed), a_in_registers ? WGMMA_REGISTER_FLOOR_CYCLES : 0);
}

/* One SM takes as long for 64 rows as for 128. A pair folds its columns into the idle half. */
static double tcgen05_compute_cycles(int m, int n, int sms) {
  return n / 2.0 * (sms == 1 ? 1 : m / 256.0);
}

double rf_tcgen05_latency_cycles(int m, int n, int sms, bool a_in_shared) {
  const double a_feed = a_in_shared ? (double)m / sms * 32 / SHARED_BYTES_PER_CLOCK : 0;
  return TCGEN05_PIPELINE_CYCLES + (sms - 1) * TCGEN05_PAIR_SIGNAL_CYCLES + a_feed +
         tcgen05_compute_cycles(m, n, sms);
}

double rf_tcgen05_cycles(int m, int n, int sms, bool a_in_shared) {
  const double rows = (double)m / sms, compute = tcgen05_compute_cycles(m, n, sms);
  const double feed = ((a_in_shared ? rows : 0) + (double)n / sms) * 32 / SHARED_BYTES_PER_CLOCK;
  return fmax(compute, feed + (sms == 1 ? 0 : TCGEN05_PAIR_CYCLES));
}

double rf_mma_sync_cycles(const rf_gpu *gpu) {
  /* From Hopper on, only the newer instructions reach the tensor cores' full rate. */
  const double most_flops_per_clock = 2560;
  return 2.0 * 16 * 8 * 16 / fmin(rf_tensor_flops_per_clock(gpu), most_flops_per_clock);
}

double rf_overlapped(double a, double b) { return sqrt(sqrt(a * a * (a * a) + b * b * (b * b))); }

double rf_roofline_us(const rf_gpu *gpu, double flops, double bytes) {
  const double flops_per_us =
      rf_tensor_flops_per_clock(gpu) * gpu->sm_count * rf_loaded_clock_hz(gpu) * 1e-6;
  return fmax(flops / flops_per_us, bytes / rf_memory_bytes_per_us(gpu));
}
