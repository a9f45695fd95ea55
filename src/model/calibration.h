/* What the cost model knows of a GPU beyond a driver's answers. The lab takes it from the facts and
 * from fitted constants; the library assumes it. */
#pragma once

typedef struct rf_calibration {
  double tensor_flops_per_clock; /* Of an SM, in 16 bits. */
  double loaded_clock_hz;
  double memory_share; /* Of the peak, in a long read. */
} rf_calibration;
