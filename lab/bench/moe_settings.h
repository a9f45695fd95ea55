/* The fields of a case of the mixture-of-experts benchmark. */
#pragma once

#include "lab/bench/benchmark.h"
#include "lab/workloads/moe.h"

extern const rf_field rf_moe_fields[];
extern const rf_column rf_moe_columns[];

rafter_status rf_moe_read_settings(const json_t *record, rf_moe_spec *spec);

/* As rf_benchmark's members of these names. */
rafter_status rf_moe_describe_case(const json_t *record, json_t *row, double *flops);
void rf_moe_shrink_case(json_t *record);

/* The weights in one expert of this intermediate size. */
double rf_expert_weight_count(const rf_moe_spec *spec, int intermediate);

double rf_moe_flops(const rf_moe_spec *spec);

/* With a quantised tensor's scales. */
double rf_tensor_bytes(const rafter_tensor *tensor);
double rf_mlp_bytes(const rafter_expert_weights *mlp);
