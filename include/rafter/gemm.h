/* Matrix products: dense, FP8 or with 4-bit weights, and plain, batched or grouped. */
#ifndef RAFTER_GEMM_H
#define RAFTER_GEMM_H

#include "rafter/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* out = (a * b^T) * scale + bias, accumulated in FP32 from the operands' exact values.
 *
 *   Dense: both are FP16, or both BF16. Either of an operand's last two strides may be the 1.
 *   FP8:   both are E4M3. A GPU needs sm90 or sm100, and takes block scales on neither operand,
 *          or on sm90 for each row of a and each 128 rows of b.
 *   W4A16: a is FP16 or BF16, and b is NVFP4 or MXFP4.
 *   W4A4:  both are NVFP4, and a has at most one global scale for each matrix.
 *
 * M and N are free, and so is K unless b is FP4, whose blocks are whole. Every other last stride
 * is 1. On a GPU, rows of codes start on multiples of 8 bytes, and other rows of a and b on
 * multiples of 16; a dense product works without that, but slowly. `out` overlaps neither itself
 * nor an input. */
typedef struct rafter_gemm_args {
  size_t struct_size;
  rafter_tensor a;       /* [M, K] or [L, M, K]. */
  rafter_tensor b;       /* [N, K] or [L, N, K]. An operand without L serves every batch. */
  rafter_tensor out;     /* [M, N], or [L, M, N] if an operand has L; FP16, BF16 or FP32. */
  rafter_tensor scale;   /* Optional; shaped and placed like a global scale of b. */
  rafter_tensor bias;    /* Optional; [N] or [L, N]; FP16, BF16 or FP32. */
  void *workspace;       /* On the tensors' device, aligned to 16 bytes. */
  size_t workspace_size; /* At least what rafter_gemm_workspace_size gives. */
  int32_t backend;       /* rafter_backend */
  int32_t reserved;      /* Zero. */
  /* Optional; INT32 [L], on the tensors' device, with L at most 1024. Makes the product a grouped
   * one: a is [M, K], out is [M, N], and rows group_ends[l - 1] to group_ends[l] - 1 take matrix l
   * of b, scale and bias. An end counts as at least the one before it and at most M. Rows past
   * the last end are zero. The last stride of a is 1, and a is not FP4. */
  rafter_tensor group_ends;
} rafter_gemm_args;

/* Bytes of workspace for this call and for every smaller shape. Data pointers may be NULL. */
RAFTER_API rafter_status rafter_gemm_workspace_size(const rafter_context *context,
                                                    const rafter_gemm_args *args, size_t *size);

RAFTER_API rafter_status rafter_gemm(const rafter_context *context, const rafter_gemm_args *args,
                                     rafter_stream stream);

/* Writes one line on the plan that rafter_gemm would run, cut to `capacity` bytes with its
 * terminator. Data pointers may be NULL. The wording is for people, and may change. */
RAFTER_API rafter_status rafter_gemm_describe(const rafter_context *context,
                                              const rafter_gemm_args *args, char *text,
                                              size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
