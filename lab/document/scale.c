#include "lab/document/scale.h"

#include <math.h>

enum { WANTED_STEPS = 5, MOST_TICKS = 7, MOST_LONG_TICKS = 5 };

/* Keeps every range and its ticks finite, whatever a user's file holds. */
#define LARGEST_VALUE 1e18

double rf_axis_value(const rf_axis *axis, const json_t *row) {
  const json_t *member = json_object_get(row, axis->key);
  const double value = json_is_number(member) ? json_number_value(member) : NAN;
  return value >= (axis->log_base ? 1 / LARGEST_VALUE : 0) && value <= LARGEST_VALUE ? value : NAN;
}

static void add_tick(rf_scale *scale, double value) {
  if (scale->tick_count < RF_MOST_TICKS) scale->ticks[scale->tick_count++] = value;
}

static void make_linear(rf_scale *scale, double high) {
  const double rough = (high > 1 / LARGEST_VALUE ? high : 1) / WANTED_STEPS;
  const double decade = pow(10, floor(log10(rough)));
  const double step = decade * (rough <= decade       ? 1
                                : rough <= 2 * decade ? 2
                                : rough <= 5 * decade ? 5
                                                      : 10);
  const int steps = (int)fmax(1, ceil(high / step - 1e-9));
  for (int i = 0; i <= steps; i++) add_tick(scale, i * step);
  scale->high = steps * step;
}

/* Steps of a power of two, or of 1, 3, 10, 30. */
static double log_step(int base, int index) {
  if (base == 2) return exp2(index);
  return pow(10, floor(index / 2.0)) * (index % 2 ? 3 : 1);
}

static void make_logarithmic(rf_scale *scale, double low, double high) {
  const int base = scale->axis->log_base;
  int first = 0;
  while (log_step(base, first + 1) <= low) first++;
  while (log_step(base, first) > low) first--;
  int last = first + 1;
  while (log_step(base, last) < high) last++;
  int stride = (int)rf_ceil_div(last - first, scale->axis->is_bytes ? MOST_LONG_TICKS : MOST_TICKS);
  if (base == 10 && stride > 1) stride += stride % 2;
  const bool skips_first = base == 10 && stride > 1 && first % 2;
  for (int index = first + skips_first; index <= last; index += stride)
    add_tick(scale, log_step(base, index));
  scale->low = log_step(base, first);
  scale->high = log_step(base, last);
}

rf_scale rf_make_scale(const rf_axis *axis, double low, double high) {
  rf_scale scale = {.axis = axis};
  if (!(low <= high)) low = high = 1;
  if (axis->log_base)
    make_logarithmic(&scale, low, high);
  else
    make_linear(&scale, high);
  return scale;
}

double rf_place(const rf_scale *scale, double value) {
  if (!scale->axis->log_base) return value / scale->high;
  return log(value / scale->low) / log(scale->high / scale->low);
}

rf_text rf_tick_text(const rf_axis *axis, double value) {
  static const char *const bytes[] = {" B", " KiB", " MiB", " GiB", " TiB"};
  static const char *const counts[] = {"", "k", "M", "G", "T"};
  const double thousand = axis->log_base == 2 || axis->is_bytes ? 1024 : 1000;
  const bool is_short = !axis->is_bytes && value < 1e4;
  int unit = 0;
  for (; !is_short && value >= thousand && unit + 1 < RF_COUNT(bytes); unit++) value /= thousand;
  rf_text text;
  if (axis->notation == RF_PERCENT)
    snprintf(text.text, sizeof text.text, value < 0.095 ? "%.2g%%" : "%.0f%%", 100 * value);
  else
    snprintf(text.text, sizeof text.text, "%.4g%s%s", value,
             (axis->is_bytes ? bytes : counts)[unit], axis->notation == RF_RATIO ? "×" : "");
  return text;
}
