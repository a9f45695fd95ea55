#include "lab/document/scale.h"

#include <math.h>

enum { WANTED_STEPS = 5, MOST_LOG_STEPS = 7 };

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

/* The range ends at the nearest half of a power, so that little of the plot is empty. */
static void make_logarithmic(rf_scale *scale, double low, double high) {
  const double base = scale->axis->log_base;
  const double parts = base == 10 ? 2 : 1;
  double first = floor(log(low) / log(base) * parts + 1e-9) / parts;
  double last = ceil(log(high) / log(base) * parts - 1e-9) / parts;
  if (last - first < 2) {
    first = floor(first);
    last = fmax(first + 1, ceil(last));
  }
  const int stride = (int)ceil((last - first) / MOST_LOG_STEPS);
  for (int power = (int)ceil(first); power <= last; power += stride)
    add_tick(scale, pow(base, power));
  scale->low = pow(base, first);
  scale->high = pow(base, last);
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
    snprintf(text.text, sizeof text.text, "%.3g%%", 100 * value);
  else
    snprintf(text.text, sizeof text.text, "%.4g%s%s", value,
             (axis->is_bytes ? bytes : counts)[unit], axis->notation == RF_RATIO ? "×" : "");
  return text;
}
