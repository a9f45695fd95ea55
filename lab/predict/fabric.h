/* The links between GPUs, and the time of moving data over them. No link has been measured. */
#pragma once

#include "lab/facts/facts.h"

/* PCIe 5.0 with 16 lanes, one way. */
#define RF_PCIE_GB_PER_S 64.0

/* Rates are of one GPU and one way, and NaN where the facts lack them. */
typedef struct rf_fabric {
  int64_t domain;       /* The GPUs that reach each other without the network. */
  bool has_nvlink;      /* Otherwise they use PCIe. */
  double link_gb_per_s; /* Within the domain. */
  double network_gb_per_s;
  double efficiency; /* The share of those rates that carries data. */
  double link_latency_us, network_latency_us;
} rf_fabric;

/* A system is one domain. A GPU's is the largest system of the facts that is made of it. */
rf_fabric rf_fabric_of(const rf_facts *facts, const rf_sheet *sheet);

/* Options that override the members. */
/* clang-format off */
#define RF_FABRIC_FIELDS \
    {"domain", "SIZE", "GPUs on one NVLink switch (the system's, or the largest known)", false}, \
    {"link_gb_per_s", "NUMBER", "a GPU's rate within it, one way (from the facts)", false}, \
    {"network_gb_per_s", "NUMBER", "and beyond it (from the facts)", false}, \
    {"link_efficiency", "NUMBER", "the share of those rates that carries data (0.8)", false}, \
    {"link_latency_us", "NUMBER", "of one exchange within the domain (5)", false}, \
    {"network_latency_us", "NUMBER", "and beyond it (15)", false}
/* clang-format on */

rafter_status rf_read_fabric(const json_t *record, rf_fabric *fabric);

/* Refuses a job of `gpus` that needs a rate which is unknown. */
rafter_status rf_check_fabric(const rf_fabric *fabric, int64_t gpus);

/* Says what is assumed for such a job. */
json_t *rf_describe_fabric(const rf_fabric *fabric, int64_t gpus);

/* Each GPU sends these bytes inside and outside its domain at once, and receives as many. */
double rf_exchange_us(const rf_fabric *fabric, double link_bytes, double network_bytes);

/* Sums `bytes` over `gpus` neighbours: within each domain first, and then between domains. */
double rf_all_reduce_us(const rf_fabric *fabric, int64_t gpus, double bytes);
