#include "strided.h"

#include <string.h>

#define GPU_ROW_ALIGNMENT 16

int64_t rf_strided_count(const rf_strided *array, int first, int end) {
  int64_t count = 1;
  for (int d = first; d < end; d++) count *= array->shape[d];
  return count;
}

rf_strided rf_contiguous(void *data, rafter_dtype dtype, const rf_strided *like, int rank) {
  rf_strided array = {.data = data, .dtype = dtype, .rank = rank, .device = like->device};
  for (int d = 0; d < rank; d++) {
    array.shape[d] = like->shape[d];
    array.strides[d] = rf_strided_count(like, d + 1, rank);
  }
  return array;
}

bool rf_merge(rf_strided *array, int first, int end) {
  if (end - first == 1) return true;
  const bool empty = rf_strided_count(array, 0, array->rank) == 0;
  int64_t size = 1;
  int64_t stride = 0;
  for (int d = end - 1; d >= first; d--) {
    if (size == 1)
      stride = array->strides[d];
    else if (array->shape[d] > 1 && array->strides[d] != size * stride && !empty)
      return false;
    size *= array->shape[d];
  }
  const size_t rest = (size_t)(array->rank - end) * sizeof(int64_t);
  memmove(array->shape + first + 1, array->shape + end, rest);
  memmove(array->strides + first + 1, array->strides + end, rest);
  array->shape[first] = size;
  array->strides[first] = stride;
  array->rank += 1 - (end - first);
  return true;
}

bool rf_fold(rf_strided *array, int stack_rank) {
  if (array->rank <= stack_rank) return array->rank == 0; /* The operator refuses a scalar. */
  return rf_merge(array, stack_rank, array->rank - 1) &&
         (stack_rank == 0 || rf_merge(array, 0, stack_rank));
}

bool rf_has_unit_stride(const rf_strided *array, bool transposable) {
  if (array->rank < 1 || rf_strided_count(array, 0, array->rank) == 0) return true;
  for (int d = 0; d < array->rank; d++)
    if (array->shape[d] > 1 && array->strides[d] < 0) return false;
  const int last = array->rank - 1;
  if (array->shape[last] == 1 || array->strides[last] == 1) return true;
  return transposable && last > 0 && array->shape[last - 1] > 1 && array->strides[last - 1] == 1;
}

bool rf_rows_are_usable(const rf_strided *array) {
  if (array->rank < 1 || rf_strided_count(array, 0, array->rank) == 0) return true;
  const int64_t element = rafter_dtype_bits(array->dtype) / 8;
  const int64_t alignment = array->device.type == RAFTER_DEVICE_CUDA ? GPU_ROW_ALIGNMENT : element;
  for (int d = 0; d < array->rank - 1; d++)
    if (array->shape[d] > 1 && array->strides[d] * element % alignment) return false;
  return (uintptr_t)array->data % (uintptr_t)alignment == 0 && rf_has_unit_stride(array, false);
}
