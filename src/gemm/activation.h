/* The activations that a grouped GEMM can end in: in FP32 for kernels, and in double for C. */
#pragma once

#include <math.h>

#include "gemm/problem.h"

#ifdef __CUDACC__
typedef float rf_real;
#else
typedef double rf_real;
#endif

/* (1 + tanh(y)) / 2 is sigmoid(2 y), and GELU's y is sqrt(2 / pi) * (g + 0.044715 g^3). */
#define RF_GELU_SLOPE 1.5957691216057308
#define RF_GELU_CUBIC 0.044715
#define RF_CLAMPED_SLOPE 1.702
#define RF_CLAMP 7

/* value * sigmoid(x) */
RF_INLINE rf_real rf_times_sigmoid(rf_real value, rf_real x) {
#ifdef __CUDA_ARCH__
  /* The intrinsics would spend three more instructions on results too small to count beside 1. */
  float power, inverse;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.442695041F));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power));
  return value * inverse;
#else
  return value / (1 + exp(-x));
#endif
}

/* Comparisons, unlike fmin and fmax, let a NaN through. */
RF_INLINE rf_real rf_at_most(rf_real x, rf_real most) { return x > most ? most : x; }
RF_INLINE rf_real rf_at_least(rf_real x, rf_real least) { return x < least ? least : x; }

/* An activation without a gate ignores `gate`. */
RF_INLINE rf_real rf_activate(rf_activation activation, rf_real gate, rf_real up) {
  if (activation == RF_ACTIVATION_NONE) return up;
  if (activation == RF_ACTIVATION_RELU2) return rf_at_least(up, 0) * rf_at_least(up, 0);
  rf_real slope = 1;
  if (activation == RF_ACTIVATION_GEGLU) {
    slope = (rf_real)RF_GELU_SLOPE * (1 + (rf_real)RF_GELU_CUBIC * gate * gate);
  } else if (activation == RF_ACTIVATION_CLAMPED_SWIGLU) {
    slope = (rf_real)RF_CLAMPED_SLOPE;
    gate = rf_at_most(gate, RF_CLAMP);
    up = rf_at_least(rf_at_most(up, RF_CLAMP), -RF_CLAMP) + 1;
  }
  return rf_times_sigmoid(gate, slope * gate) * up;
}

/* The row of `b` behind column `column` of the product, when each gate is put just before its up:
 * output j of a gated problem then joins columns 2 j and 2 j + 1. */
RF_INLINE int64_t rf_paired_weight_row(const rf_gemm_problem *problem, int64_t column) {
  if (!rf_gemm_is_gated(problem) || problem->interleaved) return column;
  return (column & 1) * (problem->n >> 1) + (column >> 1);
}
