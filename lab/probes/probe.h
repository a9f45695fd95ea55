/* A probe: a microbenchmark that fills one table. */
#pragma once

#include "lab/bench/nvml.h"
#include "lab/report/report.h"
#include "lab/rig.h"

/* What the probes of one run share. */
typedef struct rf_prober {
  rf_rig rig;       /* Reset before each probe. */
  rf_nvml *nvml;    /* NULL if it is absent. */
  int idle_mhz;     /* NVML's clock before any work; zero if unknown. */
  double budget_ms; /* For each figure. */
  FILE *progress;
} rf_prober;

typedef struct rf_probe rf_probe;

/* One probe at work. */
typedef struct rf_probing {
  const rf_prober *prober;
  const rf_rig *rig;
  const rf_gpu *gpu;
  const rf_probe *probe;
  int index, count; /* The probe's place among those of this run. */
  rf_report table;  /* Its `results` are the file's rows, and its `summary` the headlines. */
  int loaded_mhz;   /* NVML's highest clock, and all of its reasons for a lower one, under load. */
  uint64_t clock_reasons;
} rf_probing;

struct rf_probe {
  const char *name, *about; /* The name is also its file's. */
  const rf_column *columns[3];
  /* RAFTER_UNSUPPORTED_HARDWARE means that it cannot run here, and any other error that it broke.
   */
  rafter_status (*run)(rf_probing *probing);
};

extern const rf_probe rf_wgmma_latency_probe, rf_wgmma_throughput_probe, rf_mma_latency_probe,
    rf_mma_throughput_probe, rf_latency_probe, rf_bandwidth_probe, rf_l2_sweep_probe,
    rf_l2_map_probe, rf_launch_probe, rf_special_probe, rf_decompress_probe,
    rf_tcgen05_latency_probe, rf_tcgen05_throughput_probe, rf_tmem_probe;

/* All of them, in the order in which they run. */
extern const rf_probe *const rf_probes[];
extern const int rf_probe_count;

/* Whether a list of names, patterns or first words, separated by commas, takes in the probe. */
bool rf_probe_is_named(const rf_probe *probe, const char *names);

/* Adds a row's member `key` to the few figures that the command prints. */
void rf_add_headline(rf_probing *probing, const json_t *row, const char *key, const char *unit,
                     json_t *title);

/* Redraws the progress bar, on a terminal. */
void rf_show_progress(const rf_probing *probing, int done, int total);
void rf_clear_progress(const rf_prober *prober);
