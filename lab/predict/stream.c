#include "lab/predict/stream.h"

#include <math.h>

/* From a kernel's start to its first bytes, and from its last store to its end. */
#define FILL_AND_DRAIN_US 0.6
/* What memory loses in turning its bus around, with as many writes as reads. */
#define TURNAROUND_LOSS 0.04
/* L2 takes writes at half the rate of reads. */
#define L2_WRITE_COST 2.0
#define VECTOR_FLOPS_PER_CLOCK 256.0

const rf_choice rf_stream_kinds[] = {{"copy", RF_STREAM_COPY},
                                     {"triad", RF_STREAM_TRIAD},
                                     {"read", RF_STREAM_READ},
                                     {"write", RF_STREAM_WRITE},
                                     {0}};

rf_stream_shape rf_stream_shape_of(rf_stream_kind kind, double array_bytes) {
  const double reads = kind == RF_STREAM_TRIAD ? 2 : kind == RF_STREAM_WRITE ? 0 : 1;
  return (rf_stream_shape){.read_bytes = reads * array_bytes,
                           .written_bytes = kind == RF_STREAM_READ ? 0 : array_bytes,
                           .flops = kind == RF_STREAM_TRIAD ? 2 * array_bytes / 4 : 0};
}

rf_prediction rf_predict_stream(const rf_target *target, const rf_stream_shape *shape) {
  const double bytes = shape->read_bytes + shape->written_bytes;
  const double mixing = 2 * fmin(shape->read_bytes, shape->written_bytes) / fmax(bytes, 1);
  const double missed = shape->cached ? rf_missed_share(target, bytes, 1) : 1;
  /* With the tensor cores at rest, the clock stays at its highest. */
  const double clocks_per_us = target->gpu.clock_hz * 1e-6;
  rf_prediction p = {.bytes = bytes};
  p.resource_us[RF_BY_LATENCY] = RF_LAUNCH_US + FILL_AND_DRAIN_US;
  p.resource_us[RF_BY_MEMORY] =
      missed * bytes / rf_stream_bytes_per_us(target) / (1 - TURNAROUND_LOSS * mixing);
  p.resource_us[RF_BY_L2] = fmax(shape->read_bytes, L2_WRITE_COST * shape->written_bytes) /
                            target->l2_bytes_per_clock / clocks_per_us;
  const double vector_us =
      shape->flops / VECTOR_FLOPS_PER_CLOCK / target->gpu.sm_count / clocks_per_us;
  p.us = p.resource_us[RF_BY_LATENCY] +
         fmax(fmax(p.resource_us[RF_BY_MEMORY], p.resource_us[RF_BY_L2]), vector_us);
  rf_finish_prediction(target, RF_BF16, &p);
  p.flops = shape->flops; /* They are not the tensor cores'. */
  return p;
}
