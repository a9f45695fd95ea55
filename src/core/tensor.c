#include "core/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* More than any address space holds, and small enough that sizes in bits cannot overflow. */
#define LARGEST_EXTENT ((int64_t)1 << 52)

static const struct {
  const char *name;
  int bits;
} dtypes_known[] = {
    [RAFTER_DTYPE_NONE] = {"none", 0}, [RAFTER_F32] = {"fp32", 32},
    [RAFTER_F16] = {"fp16", 16},       [RAFTER_BF16] = {"bf16", 16},
    [RAFTER_F8_E4M3] = {"e4m3", 8},    [RAFTER_F8_E5M2] = {"e5m2", 8},
    [RAFTER_F8_E8M0] = {"e8m0", 8},    [RAFTER_F4_E2M1] = {"e2m1", 4},
    [RAFTER_F64] = {"fp64", 64},       [RAFTER_I8] = {"int8", 8},
    [RAFTER_I16] = {"int16", 16},      [RAFTER_I32] = {"int32", 32},
    [RAFTER_I64] = {"int64", 64},      [RAFTER_U8] = {"uint8", 8},
    [RAFTER_U16] = {"uint16", 16},     [RAFTER_U32] = {"uint32", 32},
    [RAFTER_U64] = {"uint64", 64},     [RAFTER_BOOL] = {"bool", 8},
};

static bool is_known(int dtype) { return dtype >= 0 && dtype < RF_COUNT(dtypes_known); }

const char *rafter_dtype_name(rafter_dtype dtype) {
  return is_known((int)dtype) ? dtypes_known[dtype].name : "unknown";
}

int rafter_dtype_bits(rafter_dtype dtype) {
  return is_known((int)dtype) ? dtypes_known[dtype].bits : 0;
}

rafter_tensor rafter_tensor_contiguous(void *data, rafter_dtype dtype, rafter_device device,
                                       int rank, const int64_t *shape) {
  rafter_tensor tensor = {.data = data, .dtype = dtype, .rank = rank, .device = device};
  if (rank < 0 || rank > RAFTER_MAX_RANK) return tensor;
  uint64_t stride = 1; /* Unsigned, because an absurd shape is refused later, not here. */
  for (int d = rank - 1; d >= 0; d--) {
    tensor.shape[d] = shape ? shape[d] : -1; /* Not 0, which would pass as an empty tensor. */
    tensor.strides[d] = (int64_t)stride;
    stride *= (uint64_t)rf_max(tensor.shape[d], 1);
  }
  return tensor;
}

static void append(rf_text *text, const char *more) {
  const size_t used = strlen(text->text);
  snprintf(text->text + used, sizeof text->text - used, "%s", more);
}

static rf_text list_text(int count, const int64_t *values) {
  rf_text text = {"["};
  for (int i = 0; i < count && i < RAFTER_MAX_RANK; i++) {
    char number[32];
    snprintf(number, sizeof number, "%s%" PRId64, i ? ", " : "", values[i]);
    append(&text, number);
  }
  append(&text, "]");
  return text;
}

static rf_text dtypes_text(uint32_t dtypes) {
  rf_text text = {""};
  for (int dtype = 0; dtype < RF_COUNT(dtypes_known); dtype++) {
    if (!(dtypes & RF_DTYPE(dtype))) continue;
    dtypes &= ~RF_DTYPE(dtype);
    if (text.text[0]) append(&text, dtypes ? ", " : " or ");
    append(&text, dtypes_known[dtype].name);
  }
  return text;
}

rf_text rf_shape_text(const rafter_tensor *tensor) {
  return list_text(tensor->rank, tensor->shape);
}

rf_text rf_strides_text(const rafter_tensor *tensor) {
  return list_text(tensor->rank, tensor->strides);
}

rf_text rf_device_text(rafter_device device) {
  rf_text text = {"cpu"};
  if (device.type == RAFTER_DEVICE_CUDA)
    snprintf(text.text, sizeof text.text, "cuda:%d", device.index);
  else if (device.type != RAFTER_DEVICE_CPU)
    snprintf(text.text, sizeof text.text, "unknown device type %d", device.type);
  return text;
}

static rafter_status check_extent(const char *name, const rafter_tensor *tensor) {
  int64_t count = 1;
  for (int d = 0; d < tensor->rank; d++) {
    if (tensor->shape[d] < 0)
      return RF_INVALID("%s has shape %s; sizes cannot be negative", name,
                        rf_shape_text(tensor).text);
    const int64_t stride = rf_stride(tensor, tensor->rank - d);
    if (stride < 0)
      return RF_UNSUPPORTED("%s has strides %s; copy it so that none is negative", name,
                            rf_strides_text(tensor).text);
    int64_t reach = 0;
    if (__builtin_mul_overflow(count, rf_max(tensor->shape[d], 1), &count) ||
        __builtin_mul_overflow(stride, tensor->shape[d], &reach) || count > LARGEST_EXTENT ||
        reach > LARGEST_EXTENT)
      return RF_INVALID("%s has shape %s and strides %s, which is larger than any memory", name,
                        rf_shape_text(tensor).text, rf_strides_text(tensor).text);
  }
  return RAFTER_OK;
}

rafter_status rf_check_tensor(const char *name, const rafter_tensor *tensor, uint32_t dtypes,
                              int min_rank, int max_rank) {
  if (!rf_present(tensor))
    return RF_INVALID("%s is missing; give a tensor of %s", name, dtypes_text(dtypes).text);
  if (!is_known(tensor->dtype) || !(dtypes & RF_DTYPE(tensor->dtype)))
    return RF_INVALID("%s has dtype %s; it must be %s", name, rafter_dtype_name(tensor->dtype),
                      dtypes_text(dtypes).text);
  if (tensor->rank < min_rank || tensor->rank > max_rank)
    return min_rank == max_rank
               ? RF_INVALID("%s has %d dimensions; it must have %d", name, tensor->rank, min_rank)
               : RF_INVALID("%s has %d dimensions; it must have %d to %d", name, tensor->rank,
                            min_rank, max_rank);
  if (tensor->device.type != RAFTER_DEVICE_CPU && tensor->device.type != RAFTER_DEVICE_CUDA)
    return RF_INVALID("%s has device type %d; it must be RAFTER_DEVICE_CPU or RAFTER_DEVICE_CUDA",
                      name, tensor->device.type);
  if (tensor->quantization && tensor->dtype != RAFTER_F4_E2M1 && tensor->dtype != RAFTER_F8_E4M3)
    return RF_UNSUPPORTED("%s has dtype %s and a quantization; only e2m1 and e4m3 tensors take one",
                          name, rafter_dtype_name(tensor->dtype));
  return check_extent(name, tensor);
}

int64_t rf_element_count(const rafter_tensor *tensor) {
  int64_t count = 1;
  for (int d = 0; d < tensor->rank; d++) count *= tensor->shape[d];
  return count;
}

bool rf_is_contiguous(const rafter_tensor *tensor) {
  if (rf_element_count(tensor) == 0) return true;
  int64_t expected = 1;
  for (int d = tensor->rank - 1; d >= 0; d--) {
    if (tensor->shape[d] > 1 && tensor->strides[d] != expected) return false;
    expected *= tensor->shape[d];
  }
  return true;
}

static int64_t bytes_of(const rafter_tensor *tensor, int64_t elements) {
  return rf_ceil_div(elements * rafter_dtype_bits(tensor->dtype), 8);
}

int64_t rf_span_bytes(const rafter_tensor *tensor) {
  if (!rf_present(tensor)) return 0;
  int64_t last = 0;
  for (int d = 0; d < tensor->rank; d++) {
    if (tensor->shape[d] == 0) return 0;
    last += (tensor->shape[d] - 1) * tensor->strides[d];
  }
  return bytes_of(tensor, last + 1);
}

rafter_status rf_check_shape(const char *name, const rafter_tensor *tensor, int rank,
                             const int64_t *shape) {
  if (tensor->rank == rank && memcmp(tensor->shape, shape, (size_t)rank * sizeof *shape) == 0)
    return RAFTER_OK;
  return RF_INVALID("%s has shape %s; it must be %s", name, rf_shape_text(tensor).text,
                    list_text(rank, shape).text);
}

rafter_status rf_check_device(const char *name, const rafter_tensor *tensor, rafter_device device) {
  if (rf_same_device(tensor->device, device)) return RAFTER_OK;
  return RF_INVALID("%s is on %s; it must be on %s with the call's other tensors", name,
                    rf_device_text(tensor->device).text, rf_device_text(device).text);
}

rafter_status rf_check_rows(const char *name, const rafter_tensor *tensor, int alignment) {
  if (rf_element_count(tensor) == 0) return RAFTER_OK;
  if (rf_size(tensor, 1) > 1 && rf_stride(tensor, 1) != 1)
    return RF_UNSUPPORTED("%s has strides %s; the last must be 1", name,
                          rf_strides_text(tensor).text);
  if ((uintptr_t)tensor->data % (uintptr_t)alignment)
    return RF_UNSUPPORTED("%s starts at %p; it must be aligned to %d bytes", name, tensor->data,
                          alignment);
  for (int d = 2; d <= tensor->rank; d++)
    if (rf_stride(tensor, d) * rafter_dtype_bits(tensor->dtype) % ((int64_t)8 * alignment))
      return RF_UNSUPPORTED("%s has strides %s; its rows must be aligned to %d bytes", name,
                            rf_strides_text(tensor).text, alignment);
  return RAFTER_OK;
}

rafter_status rf_check_data(const char *name, const rafter_tensor *tensor) {
  if (!rf_present(tensor) || rf_element_count(tensor) == 0) return RAFTER_OK;
  if (!tensor->data)
    return RF_INVALID("%s has shape %s, but its data is NULL", name, rf_shape_text(tensor).text);
  const int64_t alignment = rf_max(bytes_of(tensor, 1), 1);
  if ((uintptr_t)tensor->data % (uintptr_t)alignment)
    return RF_INVALID("%s starts at %p; %s data must be aligned to %" PRId64 " bytes", name,
                      tensor->data, rafter_dtype_name(tensor->dtype), alignment);
  return RAFTER_OK;
}

rafter_status rf_check_writable(const char *name, const rafter_tensor *tensor) {
  if (rf_element_count(tensor) == 0) return RAFTER_OK;
  /* Each dimension must step over all that the dimensions with smaller strides reach. */
  for (int d = 1; d <= tensor->rank; d++) {
    const int64_t stride = rf_stride(tensor, d);
    int64_t inner_reach = 0;
    for (int e = 1; e <= tensor->rank; e++)
      if (e != d && rf_stride(tensor, e) <= stride)
        inner_reach += (rf_size(tensor, e) - 1) * rf_stride(tensor, e);
    if (rf_size(tensor, d) > 1 && stride <= inner_reach)
      return RF_INVALID("%s has shape %s and strides %s, so its elements overlap; an output needs "
                        "an address for each",
                        name, rf_shape_text(tensor).text, rf_strides_text(tensor).text);
  }
  return RAFTER_OK;
}

/* The width of the band that a tensor's bytes fall in, when addresses are taken modulo `pitch`. */
static int64_t band_bytes(const rafter_tensor *tensor, int64_t pitch) {
  int64_t band = bytes_of(tensor, 1);
  for (int d = 1; d <= tensor->rank; d++)
    if (rf_stride(tensor, d) * rafter_dtype_bits(tensor->dtype) % (8 * pitch))
      band += bytes_of(tensor, (rf_size(tensor, d) - 1) * rf_stride(tensor, d));
  return band;
}

rafter_status rf_check_disjoint(const char *output_name, const rafter_tensor *output,
                                const char *other_name, const rafter_tensor *other) {
  if (!rf_same_device(output->device, other->device)) return RAFTER_OK;
  const int64_t offset = (int64_t)((uintptr_t)other->data - (uintptr_t)output->data);
  /* Nearly always, the one that starts first ends before the other starts. */
  if (offset >= 0 ? offset >= rf_span_bytes(output) : offset <= -rf_span_bytes(other))
    return RAFTER_OK;
  if (!rf_span_bytes(output) || !rf_span_bytes(other)) return RAFTER_OK;
  for (int d = 2; d <= output->rank; d++) {
    const int64_t pitch = bytes_of(output, rf_stride(output, d));
    if (pitch == 0) continue;
    const int64_t start = (offset % pitch + pitch) % pitch;
    if (start >= band_bytes(output, pitch) && start + band_bytes(other, pitch) <= pitch)
      return RAFTER_OK;
  }
  return RF_INVALID("%s at %p overlaps %s at %p; give it memory of its own", output_name,
                    output->data, other_name, other->data);
}

rafter_status rf_check_workspace(const void *workspace, size_t size, size_t needed) {
  if (needed == 0) return RAFTER_OK;
  if (size < needed)
    return RF_INVALID("workspace_size is %zu; this call needs %zu bytes", size, needed);
  if (!workspace) return RF_INVALID("workspace is NULL; this call needs %zu bytes", needed);
  if ((uintptr_t)workspace % 16)
    return RF_INVALID("workspace starts at %p; it must be aligned to 16 bytes", workspace);
  return RAFTER_OK;
}
