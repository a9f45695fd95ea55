#include "lab/predict/fabric.h"

#include <inttypes.h>
#include <math.h>

/* Assumptions, of the size that collective libraries reach. */
#define USUAL_EFFICIENCY 0.8
#define USUAL_LINK_LATENCY_US 5.0
#define USUAL_NETWORK_LATENCY_US 15.0
enum { USUAL_DOMAIN = 8 };

static int64_t domain_of(const rf_facts *facts, const rf_sheet *sheet) {
  if (sheet->gpu) return (int64_t)rf_figure(sheet, RF_GPU_COUNT);
  double largest = 0;
  for (const rf_sheet *system = facts->sheets; system < facts->sheets + facts->count; system++)
    if (system->gpu == sheet) largest = fmax(largest, rf_figure(system, RF_GPU_COUNT));
  return largest > 0 ? (int64_t)largest : USUAL_DOMAIN;
}

static double gb_per_s_of_one_gpu(const rf_sheet *sheet, rf_metric metric) {
  return rf_figure(sheet, metric) / (sheet->gpu ? rf_figure(sheet, RF_GPU_COUNT) : 1) / 1e9;
}

rf_fabric rf_fabric_of(const rf_facts *facts, const rf_sheet *sheet) {
  const double nvlink = gb_per_s_of_one_gpu(sheet, RF_NVLINK_BANDWIDTH);
  return (rf_fabric){.domain = domain_of(facts, sheet),
                     .has_nvlink = nvlink != 0,
                     .link_gb_per_s = nvlink != 0 ? nvlink : RF_PCIE_GB_PER_S,
                     .network_gb_per_s = gb_per_s_of_one_gpu(sheet, RF_NETWORK_BANDWIDTH),
                     .efficiency = USUAL_EFFICIENCY,
                     .link_latency_us = USUAL_LINK_LATENCY_US,
                     .network_latency_us = USUAL_NETWORK_LATENCY_US};
}

rafter_status rf_read_fabric(const json_t *record, rf_fabric *fabric) {
  RF_TRY(rf_read_integer(record, "domain", 1, 1 << 16, &fabric->domain));
  RF_TRY(rf_read_number(record, "link_gb_per_s", 0.01, 1e6, &fabric->link_gb_per_s));
  RF_TRY(rf_read_number(record, "network_gb_per_s", 0.01, 1e6, &fabric->network_gb_per_s));
  RF_TRY(rf_read_number(record, "link_efficiency", 0.01, 1, &fabric->efficiency));
  RF_TRY(rf_read_number(record, "link_latency_us", 0, 1e6, &fabric->link_latency_us));
  return rf_read_number(record, "network_latency_us", 0, 1e6, &fabric->network_latency_us);
}

rafter_status rf_check_fabric(const rf_fabric *fabric, int64_t gpus) {
  if (rf_min(gpus, fabric->domain) > 1 && isnan(fabric->link_gb_per_s))
    return RF_UNSUPPORTED("the facts lack its nvlink_bandwidth; give --link-gb-per-s");
  if (gpus > fabric->domain && isnan(fabric->network_gb_per_s))
    return RF_UNSUPPORTED("%" PRId64 " GPUs exceed its domain of %" PRId64 ", and the facts lack "
                          "its network_bandwidth; give --network-gb-per-s",
                          gpus, fabric->domain);
  return RAFTER_OK;
}

json_t *rf_describe_fabric(const rf_fabric *fabric, int64_t gpus) {
  rf_text beyond = {""};
  if (gpus > fabric->domain)
    snprintf(beyond.text, sizeof beyond.text, ", and %.0f GB/s and %.3g µs beyond",
             fabric->network_gb_per_s, fabric->network_latency_us);
  return rf_json_text("%s of %.0f GB/s and %.3g µs among %" PRId64 " GPUs%s, with %.0f%% of the "
                      "rate carrying data. The latency and that share are assumed, not measured",
                      fabric->has_nvlink ? "NVLink" : "PCIe", fabric->link_gb_per_s,
                      fabric->link_latency_us, fabric->domain, beyond.text,
                      100 * fabric->efficiency);
}

static double transfer_us(const rf_fabric *fabric, double bytes, double gb_per_s, double latency) {
  return bytes > 0 ? latency + bytes / (1e3 * gb_per_s * fabric->efficiency) : 0;
}

double rf_exchange_us(const rf_fabric *fabric, double link_bytes, double network_bytes) {
  return fmax(
      transfer_us(fabric, link_bytes, fabric->link_gb_per_s, fabric->link_latency_us),
      transfer_us(fabric, network_bytes, fabric->network_gb_per_s, fabric->network_latency_us));
}

double rf_all_reduce_us(const rf_fabric *fabric, int64_t gpus, double bytes) {
  const double near = (double)rf_min(gpus, fabric->domain);
  const double domains = (double)rf_ceil_div(gpus, fabric->domain);
  /* A reduce-scatter and an all-gather each send all but a GPU's own share. */
  return rf_exchange_us(fabric, 2 * bytes * (near - 1) / near, 0) +
         rf_exchange_us(fabric, 0, 2 * bytes / near * (domains - 1) / domains);
}
