#include "lab/probes/tcgen05_forms.h"

#include <string.h>

#include "formats/codec.h"

enum { F16_SUMS, F32_SUMS, S32_SUMS };

static const rf_tcgen05_type types[] = {
    {"fp16", "fp32", RF_KIND_F16, 16, 0, F32_SUMS, 0x3C003C00, RAFTER_F16},
    {"fp16", "fp16", RF_KIND_F16, 16, 0, F16_SUMS, 0x3C003C00, RAFTER_F16},
    {"bf16", "fp32", RF_KIND_F16, 16, 1, F32_SUMS, 0x3F803F80, RAFTER_BF16},
    {"tf32", "fp32", RF_KIND_TF32, 8, 2, F32_SUMS, 0x3F800000, RAFTER_F32},
    {"fp8", "fp32", RF_KIND_FP8, 32, 0, F32_SUMS, 0x38383838, RAFTER_F8_E4M3},
    {"fp8", "fp16", RF_KIND_FP8, 32, 0, F16_SUMS, 0x38383838, RAFTER_F8_E4M3},
    {"int8", "int32", RF_KIND_INT8, 32, 1, S32_SUMS, 0x01010101, RAFTER_U8},
    {"nvfp4", "fp32", RF_KIND_NVFP4, 64, 1, F32_SUMS, 0x22222222, RAFTER_U8},
};

/* The shapes that every kind of the instruction has. */
static bool exists(const rf_tcgen05_form *form) {
  const int least_n = form->sms == 2 ? 32 : form->m == 128 ? 16 : 8;
  if (form->type->kind == RF_KIND_NVFP4 && (form->a_in_tmem || form->m < 128 * form->sms))
    return false;
  return form->n >= least_n;
}

int rf_list_tcgen05_forms(rf_tcgen05_form forms[RF_MOST_TCGEN05_FORMS]) {
  int count = 0;
  for (int type = 0; type < RF_COUNT(types); type++)
    for (int sms = 1; sms <= 2; sms++)
      for (int a_in_tmem = 0; a_in_tmem <= 1; a_in_tmem++)
        for (int m = 64 * sms; m <= 128 * sms; m *= 2)
          for (int n = 8; n <= 256; n *= 2) {
            const rf_tcgen05_form form = {&types[type], m, n, sms, a_in_tmem};
            if (exists(&form)) forms[count++] = form;
          }
  return count;
}

uint32_t rf_tcgen05_descriptor(const rf_tcgen05_form *form) {
  const rf_tcgen05_type *type = form->type;
  /* With block scales the sums are FP32, and their field means something else. */
  const uint32_t sums = type->kind == RF_KIND_NVFP4 ? 0 : type->sum_code;
  return sums << 4 | type->input_code << 7 | type->input_code << 10 | (uint32_t)form->n / 8 << 17 |
         (uint32_t)form->m / 16 << 24;
}

double rf_tcgen05_sum(const rf_tcgen05_type *type, uint32_t word) {
  if (type->sum_code == S32_SUMS) return (int32_t)word;
  if (type->sum_code == F16_SUMS) return rf_decode_f16((uint16_t)word);
  float value;
  memcpy(&value, &word, sizeof value);
  return value;
}
