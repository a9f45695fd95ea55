#include "lab/probes/probe.h"

#include <string.h>
#include <unistd.h>

#include "lab/input/fields.h"

enum { BAR_WIDTH = 30 };

const rf_probe *const rf_probes[] = {
    &rf_wgmma_latency_probe,
    &rf_wgmma_throughput_probe,
    &rf_mma_latency_probe,
    &rf_mma_throughput_probe,
    &rf_latency_probe,
    &rf_bandwidth_probe,
    &rf_l2_sweep_probe,
    &rf_l2_map_probe,
    &rf_launch_probe,
    &rf_special_probe,
    &rf_decompress_probe,
    /* Last, since a wait of theirs that gives up leaves the GPU unusable to this process. */
    &rf_tmem_probe,
    &rf_tcgen05_latency_probe,
    &rf_tcgen05_throughput_probe,
};
const int rf_probe_count = RF_COUNT(rf_probes);

bool rf_probe_is_named(const rf_probe *probe, const char *names) {
  char first_word[32];
  snprintf(first_word, sizeof first_word, "%.*s", (int)strcspn(probe->name, "_"), probe->name);
  json_t *list = rf_split(names, ',');
  bool named = false;
  for (size_t i = 0; i < json_array_size(list); i++) {
    const char *name = json_string_value(json_array_get(list, i));
    named |= strpbrk(name, "*?")
                 ? rf_name_matches(name, probe->name)
                 : rf_same_name(name, probe->name) || rf_same_name(name, first_word);
  }
  json_decref(list);
  return named;
}

void rf_add_headline(rf_probing *probing, const json_t *row, const char *key, const char *unit,
                     json_t *title) {
  static const char *const shared_keys[] = {"spread", "clock_mhz", "throttle"};
  json_t *headline = rf_add_row(probing->table.summary);
  rf_set_text(headline, "probe", "%s", probing->probe->name);
  json_object_set_new(headline, "figure", title);
  rf_set_number(headline, "value", rf_get_number(row, key));
  rf_set_text(headline, "unit", "%s", unit);
  for (int i = 0; i < RF_COUNT(shared_keys); i++)
    json_object_set(headline, shared_keys[i], json_object_get(row, shared_keys[i]));
}

void rf_show_progress(const rf_probing *probing, int done, int total) {
  FILE *file = probing->prober->progress;
  if (!isatty(fileno(file))) return;
  const double share = (probing->index + (double)done / total) / probing->count;
  char bar[BAR_WIDTH + 1] = "";
  for (int i = 0; i < BAR_WIDTH; i++) bar[i] = i < share * BAR_WIDTH ? '#' : '.';
  fprintf(file, "\r[%s] %3.0f%% %s", bar, 100 * share, probing->probe->name);
  fflush(file);
}

void rf_clear_progress(const rf_prober *prober) {
  if (isatty(fileno(prober->progress))) fputs("\r\033[K", prober->progress);
}
