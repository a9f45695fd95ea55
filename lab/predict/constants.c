#include "lab/predict/constants.h"

#include "lab/built_in.h"
#include "lab/input/csv.h"

#define CONSTANTS_TABLE "data/constants.csv"

const rf_choice rf_families[] = {{"vendor", RF_VENDOR_KERNELS}, {"rafter", RF_RAFTER_KERNELS}, {0}};

const rf_choice rf_architectures[] = {
    {"mma.sync", RF_MMA_SYNC}, {"wgmma", RF_WGMMA}, {"tcgen05", RF_TCGEN05}, {0}};

const rf_choice rf_models[] = {
    {"gemm", RF_GEMM_MODEL}, {"attention", RF_ATTENTION_MODEL}, {"moe", RF_MOE_MODEL}, {0}};

const rf_choice rf_fitted_models[] = {{"gemm", RF_GEMM_MODEL},
                                      {"attention", RF_ATTENTION_MODEL},
                                      {"moe", RF_MOE_MODEL},
                                      {"decompress", RF_DECOMPRESSION_MODEL},
                                      {0}};

static const rf_field columns[] = {
    {.name = "version", .required = true},
    {.name = "architecture", .required = true},
    {.name = "op", .required = true},
    {.name = "family", .required = true},
    {.name = "name", .required = true},
    {.name = "value", .required = true},
    {.name = "meaning"},
    {.name = "fitted_on"},
    {0},
};

const rf_constant *rf_constants_of(rf_model model, rf_family family) {
  /* A vendor's layer is made of its GEMMs and of streams, and Rafter decompresses nothing. */
  static const rf_constant none[] = {{0}};
  static const rf_constant *const lists[RF_FAMILIES][RF_FITTED_MODELS] = {
      {rf_vendor_gemm_constants, rf_vendor_attention_constants, none, rf_decompression_constants},
      {rf_rafter_gemm_constants, rf_rafter_attention_constants, rf_rafter_moe_constants,
       rf_decompression_constants},
  };
  return lists[family][model];
}

void rf_assume_constants(rf_model model, rf_family family, rf_constants *constants) {
  const rf_constant *list = rf_constants_of(model, family);
  *constants = (rf_constants){0};
  for (int i = 0; i < RF_MOST_CONSTANTS && list[i].name; i++)
    constants->values[i] = list[i].assumed;
}

rafter_status rf_read_constants(const char *path, json_t *rows) {
  if (path) return rf_read_csv(path, columns, rows);
  return rf_parse_csv(CONSTANTS_TABLE, rf_built_in_text(CONSTANTS_TABLE), columns, rows);
}

static rafter_status read_value(const json_t *row, const rf_constant *list, double *values) {
  rf_name_list names = {""};
  for (int i = 0; list[i].name; i++) {
    if (rf_same_name(list[i].name, rf_get_text(row, "name")))
      return rf_read_number(row, "value", list[i].low, list[i].high, &values[i]);
    rf_list_name(&names, list[i].name);
  }
  return rf_refuse_field(row, "name", "one of that model's constants: %s",
                         list->name ? names.text : "it has none");
}

rafter_status rf_apply_constants(const json_t *rows, rf_architecture architecture, rf_family family,
                                 rf_constants constants[RF_FITTED_MODELS]) {
  for (size_t i = 0; i < json_array_size(rows); i++) {
    const json_t *row = json_array_get(rows, i);
    int64_t version = 0;
    int own_architecture = 0;
    int own_family = 0;
    int model = 0;
    RF_TRY(rf_require_fields(row, columns));
    RF_TRY(rf_read_integer(row, "version", RF_CONSTANTS_VERSION, RF_CONSTANTS_VERSION, &version));
    RF_TRY(rf_read_choice(row, "architecture", rf_architectures, &own_architecture));
    RF_TRY(rf_read_choice(row, "family", rf_families, &own_family));
    RF_TRY(rf_read_choice(row, "op", rf_fitted_models, &model));
    rf_constants changed = constants[model];
    RF_TRY(read_value(row, rf_constants_of(model, own_family), changed.values));
    changed.fitted = true;
    if (own_architecture == (int)architecture &&
        (own_family == (int)family || model == RF_DECOMPRESSION_MODEL))
      constants[model] = changed;
  }
  return RAFTER_OK;
}
