/* Reading the many tensors of a call, and remembering them to check that none overlap. */
#pragma once

#include "core/tensor.h"
#include "moe/problem.h"

/* The size of a struct whose first release ended with `field`. */
#define RF_SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

#define RF_ID_DTYPES (RF_DTYPE(RAFTER_I32) | RF_DTYPE(RAFTER_I64))

typedef enum rf_access { RF_READ, RF_WRITE } rf_access;

enum { RF_MOST_TENSORS = 48 };

/* It holds pointers, so the tensors must outlive it. */
typedef struct rf_reader {
  rafter_device device;
  bool need_data;
  int count;
  struct rf_noted_tensor {
    const char *name;
    const rafter_tensor *tensor;
    rf_access access;
  } tensors[RF_MOST_TENSORS];
  rafter_tensor workspace;
} rf_reader;

/* What a matrix must be. With `rows` of RF_VECTOR, it has one dimension. */
enum { RF_VECTOR = -1 };
typedef struct rf_expected_matrix {
  uint32_t dtypes;
  int64_t rows, columns;
  rf_access access;
  bool optional;
  bool in_vectors; /* Kernels move it 16 bytes at a time. */
} rf_expected_matrix;

rafter_status rf_read_matrix(rf_reader *reader, const char *name, const rafter_tensor *tensor,
                             rf_expected_matrix expected, rf_dense_matrix *matrix);

/* Adds a tensor that was checked in another way. */
void rf_note_tensor(rf_reader *reader, const char *name, const rafter_tensor *tensor,
                    rf_access access);

/* What is written shares no byte with any other tensor, or with its scales. */
rafter_status rf_check_overlaps(const rf_reader *reader);

/* Checks that the workspace has `needed` bytes, and then the overlaps of all that was read. */
rafter_status rf_check_memory(rf_reader *reader, void *workspace, size_t size, size_t needed);

/* `value` is within `low` and `high`, both included. */
rafter_status rf_check_range(const char *name, int64_t value, int64_t low, int64_t high);
