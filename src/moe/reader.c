#include "moe/reader.h"

#include <inttypes.h>

enum { VECTOR_BYTES = 16 };

void rf_note_tensor(rf_reader *reader, const char *name, const rafter_tensor *tensor,
                    rf_access access) {
  reader->tensors[reader->count++] = (struct rf_noted_tensor){name, tensor, access};
}

rafter_status rf_read_matrix(rf_reader *reader, const char *name, const rafter_tensor *tensor,
                             rf_expected_matrix expected, rf_dense_matrix *matrix) {
  if (expected.optional && !rf_present(tensor)) return RAFTER_OK;
  const int rank = expected.rows == RF_VECTOR ? 1 : 2;
  const int64_t shape[] = {expected.rows, expected.columns};
  RF_TRY(rf_check_tensor(name, tensor, expected.dtypes, rank, rank));
  RF_TRY(rf_check_shape(name, tensor, rank, shape + 2 - rank));
  RF_TRY(rf_check_device(name, tensor, reader->device));
  if (reader->need_data) RF_TRY(rf_check_data(name, tensor));
  const bool on_gpu = reader->device.type == RAFTER_DEVICE_CUDA;
  RF_TRY(rf_check_rows(name, tensor, expected.in_vectors && on_gpu ? VECTOR_BYTES : 1));
  if (expected.access == RF_WRITE) RF_TRY(rf_check_writable(name, tensor));
  rf_note_tensor(reader, name, tensor, expected.access);
  *matrix = (rf_dense_matrix){
      .data = tensor->data, .dtype = tensor->dtype, .row_stride = rf_stride(tensor, 2)};
  return RAFTER_OK;
}

rafter_status rf_check_overlaps(const rf_reader *reader) {
  const struct rf_noted_tensor *all = reader->tensors;
  for (int i = 0; i < reader->count && reader->need_data; i++)
    for (int j = 0; j < reader->count && all[i].access == RF_WRITE; j++) {
      if (i == j) continue;
      RF_TRY(rf_check_disjoint_fp4(all[i].name, all[i].tensor, all[j].name, all[j].tensor));
    }
  return RAFTER_OK;
}

rafter_status rf_check_memory(rf_reader *reader, void *workspace, size_t size, size_t needed) {
  RF_TRY(rf_check_workspace(workspace, size, needed));
  const int64_t bytes = (int64_t)needed;
  reader->workspace = rafter_tensor_contiguous(workspace, RAFTER_U8, reader->device, 1, &bytes);
  rf_note_tensor(reader, "workspace", &reader->workspace, RF_WRITE);
  return rf_check_overlaps(reader);
}

rafter_status rf_check_range(const char *name, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return RAFTER_OK;
  return RF_INVALID("%s is %" PRId64 "; it must be from %" PRId64 " to %" PRId64, name, value, low,
                    high);
}
