/* What every operator shares: statuses, tensors, quantisation and the context.
 *
 * Rules for all calls:
 *  - The caller owns the memory and the stream. An operator neither allocates nor synchronises,
 *    can be captured in a CUDA graph, and may be called from several threads.
 *  - Outputs and workspace may hold anything on entry. A refused call writes nothing.
 *  - An argument struct starts with its own size, and zero is each field's default. Fields are
 *    only appended; a larger struct than the library knows is accepted if the rest is zero.
 */
#ifndef RAFTER_CORE_H
#define RAFTER_CORE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RAFTER_VERSION_MAJOR 0
#define RAFTER_VERSION_MINOR 1
#define RAFTER_VERSION_PATCH 0

#define RAFTER_API __attribute__((visibility("default")))

/* First initialiser of every size-prefixed struct: T x = {RAFTER_ARGS(T), .field = ...}; */
#define RAFTER_ARGS(type) .struct_size = sizeof(type)

typedef enum rafter_status {
  RAFTER_OK = 0,
  RAFTER_INVALID_ARGUMENT = 1,     /* The call has no meaning. */
  RAFTER_UNSUPPORTED_ARGUMENT = 2, /* It has one, but this back end cannot compute it. */
  RAFTER_UNSUPPORTED_HARDWARE = 3, /* No driver, no GPU, or no kernel for this GPU. */
  RAFTER_CUDA_ERROR = 4,
  RAFTER_OUT_OF_MEMORY = 5,
  RAFTER_FILE_ERROR = 6, /* A file is missing, unreadable or malformed. */
  RAFTER_PEER_ERROR = 7, /* Another rank disagrees, is late or has died, or NCCL failed. */
} rafter_status;

typedef enum rafter_dtype {
  RAFTER_DTYPE_NONE = 0, /* The tensor is absent. */
  RAFTER_F32 = 1,
  RAFTER_F16 = 2,
  RAFTER_BF16 = 3,
  RAFTER_F8_E4M3 = 4, /* e4m3fn: no infinity, and 0x7F and 0xFF are NaN. */
  RAFTER_F8_E5M2 = 5,
  RAFTER_F8_E8M0 = 6, /* 2^(byte - 127); 255 is NaN. */
  RAFTER_F4_E2M1 = 7, /* Two to a byte, the even element in the low nibble. */
  RAFTER_F64 = 8,
  RAFTER_I8 = 9,
  RAFTER_I16 = 10,
  RAFTER_I32 = 11,
  RAFTER_I64 = 12,
  RAFTER_U8 = 13,
  RAFTER_U16 = 14,
  RAFTER_U32 = 15,
  RAFTER_U64 = 16,
  RAFTER_BOOL = 17,
} rafter_dtype;

typedef enum rafter_backend {
  RAFTER_BACKEND_AUTO = 0,  /* $RAFTER_BACKEND if set, else the best for the tensors' device. */
  RAFTER_BACKEND_CPU = 1,   /* The reference, for host tensors. It accumulates in double. */
  RAFTER_BACKEND_SM80 = 2,  /* Any GPU from A100 on. */
  RAFTER_BACKEND_SM90 = 3,  /* Hopper. */
  RAFTER_BACKEND_SM100 = 4, /* B100, B200 and B300. Compiled and inspected, but never run. */
  RAFTER_BACKEND_SM120 = 5, /* GB10, RTX 50 and RTX PRO. Likewise never run. */
} rafter_backend;

typedef enum rafter_device_type {
  RAFTER_DEVICE_CPU = 0,
  RAFTER_DEVICE_CUDA = 1
} rafter_device_type;

typedef struct rafter_device {
  int32_t type;  /* rafter_device_type */
  int32_t index; /* The CUDA ordinal; 0 for the CPU. */
} rafter_device;

#define RAFTER_MAX_RANK 6

struct rafter_quantization;

/* A view of the caller's memory. A zeroed tensor is an absent one.
 * Shape and strides count elements. For RAFTER_F4_E2M1 an element is one 4-bit code, so a row of
 * K codes has shape K, takes K/2 bytes, and a contiguous matrix has strides {K, 1}. */
typedef struct rafter_tensor {
  void *data;
  const struct rafter_quantization *quantization; /* NULL unless quantised. */
  int32_t dtype;                                  /* rafter_dtype */
  int32_t rank;
  rafter_device device;
  int64_t shape[RAFTER_MAX_RANK];
  int64_t strides[RAFTER_MAX_RANK];
} rafter_tensor;

typedef enum rafter_format {
  RAFTER_FORMAT_NONE = 0,
  RAFTER_NVFP4 = 1, /* E2M1 codes, an E4M3 scale per 16, and a global scale. */
  RAFTER_MXFP4 = 2, /* E2M1 codes and an E8M0 scale per 32. */
  RAFTER_FP8 = 3,   /* E4M3 values, with a global scale, FP32 block scales, or both. */
} rafter_format;

typedef enum rafter_scale_layout {
  /* [..., rows, K / block] with a last stride of 1, as checkpoints store it. */
  RAFTER_SCALES_ROW_MAJOR = 0,
  /* Blackwell's layout: one contiguous run of bytes, of any shape. With RM = ceil(rows / 128) and
   * RK = ceil(blocks / 4), block j of row r in matrix l is at byte
   *   ((l * RM + r / 128) * RK + j / 4) * 512 + r % 32 * 16 + r % 128 / 32 * 4 + j % 4.
   * The padding may hold anything. On a GPU, the run starts on a multiple of 4 bytes. */
  RAFTER_SCALES_TILED = 1,
} rafter_scale_layout;

/* Gives the codes of a tensor [..., rows, K] their values: code * block scale * global scale. */
typedef struct rafter_quantization {
  size_t struct_size;
  int32_t format;       /* rafter_format */
  int32_t scale_layout; /* rafter_scale_layout */
  /* FP4: the format's scale dtype, or RAFTER_U8 for the same bytes. FP8: optional and FP32, with
   * any strides; [..., rows, ceil(K / 128)], or with ceil(rows / 128) for blocks of 128 x 128. */
  rafter_tensor block_scales;
  /* FP32, and 1 if absent. Its shape is [], [G] or [L, G], where L is 1 or the number of matrices
   * and each of the G values covers rows / G consecutive rows. So [rows] scales each output
   * column of a GEMM, [E, 1] each expert and [E, 2] each expert's halves. It lies on the tensor's
   * device; a single value may also lie on the host, and is then read during the call. */
  rafter_tensor global_scale;
  /* FP32 or absent: the global scale that a checkpoint calibrated for quantising this weight's
   * activations. It is there to be passed to rafter_quantize; a GEMM does not apply it. */
  rafter_tensor input_scale;
} rafter_quantization;

/* What the library knows of one device. Immutable once made, so threads can share it. */
typedef struct rafter_context rafter_context;

/* A cudaStream_t. NULL is the default stream; host tensors ignore it. */
typedef void *rafter_stream;

/* The library's version, as "major.minor.patch". */
RAFTER_API const char *rafter_version(void);

/* Why this thread's latest failed call failed. Valid until its next one. */
RAFTER_API const char *rafter_last_error(void);

/* The number of usable GPUs: 0 without a driver, or in a build without CUDA. */
RAFTER_API int rafter_gpu_count(void);

/* Makes a context for `device`, and reads $RAFTER_BACKEND. Any context runs host tensors. */
RAFTER_API rafter_status rafter_context_create(rafter_device device, rafter_context **context);
RAFTER_API void rafter_context_destroy(rafter_context *context);

/* A view of contiguous memory. A rank out of range is reported by the call that gets the view. */
RAFTER_API rafter_tensor rafter_tensor_contiguous(void *data, rafter_dtype dtype,
                                                  rafter_device device, int rank,
                                                  const int64_t *shape);

/* Names for messages and options. An unknown value is "unknown". */
RAFTER_API const char *rafter_status_name(rafter_status status);
RAFTER_API const char *rafter_dtype_name(rafter_dtype dtype);
RAFTER_API const char *rafter_backend_name(rafter_backend backend);

/* Reads "auto", "cpu", "sm80", "sm90", "sm100" or "sm120". */
RAFTER_API rafter_status rafter_backend_from_name(const char *name, rafter_backend *backend);

/* The width of one element; 0 for an unknown dtype. */
RAFTER_API int rafter_dtype_bits(rafter_dtype dtype);

#ifdef __cplusplus
}
#endif

#endif
