#include <math.h>
#include <string.h>

#include "lab/document/render.h"
#include "lab/document/scale.h"

/* Narrow enough for its text to be read on a telephone. */
enum { WIDTH = 500, LEFT = 58, RIGHT = 472, PLOT_HEIGHT = 250, BELOW = 46, LINE = 18 };
enum { BAR = 13, GROUP_GAP = 9, MOST_SERIES = 160, LONGEST_NAME = 30, CAPTION_LETTERS = 68 };

#define INK "#1c2430"
#define FAINT_INK "#5b6675"
#define GRID "#e4e8ee"

/* They differ in lightness too, and so stay apart for readers who see few colours. */
static const char *const colours[] = {"#1f6fd0", "#e08a00", "#0a8f6a", "#c23b77",
                                      "#6b4fc8", "#5b6675", "#3fb0d8", "#a0522d"};

typedef struct canvas {
  FILE *file;
  const rf_block *block;
  const rf_plot *plot;
  int series_count;
  const char *series[MOST_SERIES];
  int shades[MOST_SERIES];
  rf_scale x, y;
  double left, top, bottom;
} canvas;

void rf_print_escaped(const char *text, FILE *file) {
  for (; *text; text++) {
    if (strchr("&<>\"'", *text))
      fprintf(file, "&#%d;", *text);
    else
      fputc((unsigned char)*text < ' ' ? ' ' : *text, file);
  }
}

static const char *text_of(const json_t *row, const char *key) {
  const char *text = rf_get_text(row, key);
  return text ? text : "";
}

static const json_t *row_at(const canvas *c, size_t index) {
  return json_array_get(c->block->rows, index);
}

static int series_of(const canvas *c, const json_t *row) {
  int index = 0;
  while (index < c->series_count && strcmp(c->series[index], text_of(row, c->plot->series)) != 0)
    index++;
  return index;
}

static const char *colour_of(const canvas *c, int series) {
  return colours[c->shades[series] % RF_COUNT(colours)];
}

/* Every other colour is dashed, and drawn last, so that equal lines both show. */
static bool is_dashed(const canvas *c, int series) { return c->shades[series] % 2; }

static void find_series(canvas *c, const json_t *palette) {
  int others = 0;
  for (size_t i = 0; i < json_array_size(c->block->rows); i++) {
    const int index = series_of(c, row_at(c, i));
    if (index < c->series_count || index == MOST_SERIES) continue;
    c->series[c->series_count++] = text_of(row_at(c, i), c->plot->series);
    const json_t *shade = json_object_get(palette, c->series[index]);
    const bool is_gpu = strcmp(c->plot->series, "gpu") == 0;
    c->shades[index] = is_gpu && shade ? (int)json_integer_value(shade)
                                       : others++ + (is_gpu ? (int)json_object_size(palette) : 0);
  }
}

static rf_text shortened(const char *name) {
  rf_text text;
  size_t length = strnlen(name, LONGEST_NAME);
  while (((unsigned char)name[length] & 0xC0) == 0x80) length--;
  snprintf(text.text, sizeof text.text, "%.*s%s", (int)length, name, name[length] ? "…" : "");
  return text;
}

/* A generous guess, since the font is the reader's. */
static double width_of(const char *name) {
  const rf_text shown = shortened(name);
  double width = 0;
  for (const char *c = shown.text; *c; c++)
    width += strchr("mwMW", *c) ? 12 : strchr(" ,.-fijlrt", *c) ? 4.6 : 8;
  return width;
}

/* Nothing is drawn without a file, which is how the height is found first. */
static void draw_text(const canvas *c, double x, double y, const char *attributes,
                      const char *text) {
  if (!c->file) return;
  fprintf(c->file, "<text x=\"%.1f\" y=\"%.1f\" %s>", x, y, attributes);
  rf_print_escaped(text, c->file);
  fputs("</text>\n", c->file);
}

static void draw_line(const canvas *c, double x1, double y1, double x2, double y2,
                      const char *colour) {
  fprintf(c->file, "<path d=\"M%.1f %.1fL%.1f %.1f\" stroke=\"%s\"/>\n", x1, y1, x2, y2, colour);
}

static double draw_caption(const canvas *c) {
  double y = 6;
  for (const char *rest = json_string_value(c->block->text); *rest; rest += *rest == ' ') {
    size_t length = strnlen(rest, CAPTION_LETTERS);
    while (length > 1 && rest[length] && rest[length] != ' ') length--;
    rf_text line;
    snprintf(line.text, sizeof line.text, "%.*s", (int)length, rest);
    draw_text(c, 12, y += LINE, "font-weight=\"600\"", line.text);
    rest += length;
  }
  draw_text(c, 12, y += LINE, "fill=\"" FAINT_INK "\" font-style=\"italic\"",
            rf_provenance_text(rf_block_provenance(c->block)).text);
  return y + 4;
}

static double draw_legend(const canvas *c, double y) {
  double x = 12;
  y += LINE;
  for (int i = 0; i < c->series_count; i++) {
    const double width = 30 + width_of(c->series[i]);
    if (x + width > WIDTH) {
      x = 12;
      y += LINE;
    }
    if (c->file)
      fprintf(c->file,
              "<rect x=\"%.1f\" y=\"%.1f\" width=\"11\" height=\"11\" rx=\"2\" fill=\"%s\"/>", x,
              y - 10, colour_of(c, i));
    draw_text(c, x + 16, y, "", shortened(c->series[i]).text);
    x += width;
  }
  return y + 14;
}

static rf_scale fit(const canvas *c, const rf_axis *axis, const rf_axis *also) {
  double low = INFINITY;
  double high = -INFINITY;
  for (size_t i = 0; i < json_array_size(c->block->rows); i++) {
    const double values[] = {rf_axis_value(axis, row_at(c, i)), rf_axis_value(also, row_at(c, i))};
    low = fmin(low, fmin(values[0], values[1]));
    high = fmax(high, fmax(values[0], values[1]));
  }
  return rf_make_scale(axis, low, c->plot->kind == RF_BARS ? 1.12 * high : high);
}

static double x_at(const canvas *c, double value) {
  return c->left + (RIGHT - c->left) * rf_place(&c->x, value);
}

static double y_at(const canvas *c, double value) {
  return c->bottom - (c->bottom - c->top) * rf_place(&c->y, value);
}

static void draw_axes(const canvas *c) {
  for (int i = 0; i < c->x.tick_count; i++) {
    const double x = x_at(c, c->x.ticks[i]);
    draw_line(c, x, c->top, x, c->bottom, GRID);
    draw_text(c, x, c->bottom + 17, "text-anchor=\"middle\" fill=\"" FAINT_INK "\"",
              rf_tick_text(&c->plot->x, c->x.ticks[i]).text);
  }
  for (int i = 0; i < c->y.tick_count; i++) {
    const double y = y_at(c, c->y.ticks[i]);
    draw_line(c, c->left, y, RIGHT, y, GRID);
    draw_text(c, c->left - 6, y + 4, "text-anchor=\"end\" fill=\"" FAINT_INK "\"",
              rf_tick_text(&c->plot->y, c->y.ticks[i]).text);
  }
  draw_line(c, c->left, c->bottom, RIGHT, c->bottom, FAINT_INK);
  draw_text(c, (c->left + RIGHT) / 2, c->bottom + 37, "text-anchor=\"middle\"", c->plot->x.title);
  if (c->plot->kind != RF_BARS)
    draw_text(c, -(c->top + c->bottom) / 2, 14, "text-anchor=\"middle\" transform=\"rotate(-90)\"",
              c->plot->y.title);
}

static bool find_point(const canvas *c, const json_t *row, double *x, double *y) {
  *x = x_at(c, rf_axis_value(&c->plot->x, row));
  *y = y_at(c, rf_axis_value(&c->plot->y, row));
  return isfinite(*x) && isfinite(*y);
}

static bool is_dot(const canvas *c, const json_t *row) {
  return c->plot->kind == RF_SCATTER || json_is_true(json_object_get(row, "is_dot")) ||
         rf_row_provenance(c->block, row) & (RF_MEASURED_HERE | RF_RECORDED);
}

static void draw_curve(const canvas *c, int series) {
  bool is_started = false;
  for (size_t i = 0; i < json_array_size(c->block->rows); i++) {
    const json_t *row = row_at(c, i);
    double x = 0;
    double y = 0;
    if (series_of(c, row) != series || is_dot(c, row) || !find_point(c, row, &x, &y)) continue;
    fprintf(c->file, "%s%.1f %.1f", is_started ? "L" : "<path d=\"M", x, y);
    is_started = true;
  }
  if (is_started)
    fprintf(c->file,
            "\" fill=\"none\" stroke=\"%s\" stroke-width=\"2.2\" stroke-linejoin=\"round\"%s/>\n",
            colour_of(c, series), is_dashed(c, series) ? " stroke-dasharray=\"6 4\"" : "");
}

static void draw_dot(const canvas *c, const json_t *row) {
  const int series = series_of(c, row);
  double x = 0;
  double y = 0;
  if (series == MOST_SERIES || !is_dot(c, row) || !find_point(c, row, &x, &y)) return;
  const bool is_crowded = c->plot->kind == RF_SCATTER || json_array_size(c->block->rows) > 200;
  fprintf(c->file, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"%s\" fill=\"%s\"><title>", x, y,
          is_crowded ? "2.8\" fill-opacity=\".65" : "3.8\" stroke=\"#fff", colour_of(c, series));
  const char *shape = rf_get_text(row, "shape");
  rf_print_escaped(shape ? shape : text_of(row, c->plot->series), c->file);
  fprintf(c->file, ": %s, %s</title></circle>\n",
          rf_tick_text(&c->plot->x, rf_get_number(row, c->plot->x.key)).text,
          rf_tick_text(&c->plot->y, rf_get_number(row, c->plot->y.key)).text);
}

static void draw_points(const canvas *c) {
  if (c->plot->kind == RF_SCATTER) draw_line(c, c->left, c->bottom, RIGHT, c->top, FAINT_INK);
  for (int dashed = 0; dashed < 2; dashed++)
    for (int series = 0; series < c->series_count; series++)
      if (is_dashed(c, series) == dashed) draw_curve(c, series);
  for (size_t i = 0; i < json_array_size(c->block->rows); i++) draw_dot(c, row_at(c, i));
}

static void draw_bar(const canvas *c, const json_t *row, double y) {
  const double value = rf_axis_value(&c->plot->x, row);
  if (!c->file || isnan(value) || series_of(c, row) == MOST_SERIES) return;
  fprintf(c->file, "<rect x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%d\" fill=\"%s\"/>",
          c->left, y, x_at(c, value) - c->left, BAR - 2, colour_of(c, series_of(c, row)));
  draw_text(c, x_at(c, value) + 4, y + BAR - 3, "font-size=\"11\"",
            rf_tick_text(&c->plot->x, value).text);
}

/* Returns where the bars end. */
static double draw_bars(const canvas *c) {
  const char *key = c->plot->y.key;
  double y = c->top;
  double group_top = y;
  for (size_t i = 0; i < json_array_size(c->block->rows); i++) {
    const json_t *row = row_at(c, i);
    draw_bar(c, row, y + GROUP_GAP / 2.0);
    y += BAR;
    if (strcmp(text_of(row, key), text_of(row_at(c, i + 1), key)) == 0) continue;
    y += GROUP_GAP;
    draw_text(c, c->left - 6, (group_top + y) / 2 + 3, "text-anchor=\"end\"",
              shortened(text_of(row, key)).text);
    group_top = y;
  }
  return y;
}

static void lay_out(canvas *c, bool stands_alone) {
  const rf_plot *plot = c->plot;
  c->top = draw_legend(c, stands_alone ? draw_caption(c) : 0);
  c->x = fit(c, &plot->x, plot->kind == RF_SCATTER ? &plot->y : &plot->x);
  if (plot->kind != RF_BARS) {
    c->y = fit(c, &plot->y, plot->kind == RF_SCATTER ? &plot->x : &plot->y);
    c->bottom = c->top + PLOT_HEIGHT;
    return;
  }
  for (size_t i = 0; i < json_array_size(c->block->rows); i++)
    c->left = fmax(c->left, 14 + width_of(text_of(row_at(c, i), plot->y.key)));
  c->bottom = draw_bars(c);
}

void rf_print_svg(const rf_document *document, const rf_block *plot, bool stands_alone,
                  FILE *file) {
  canvas c = {.block = plot, .plot = &plot->plot, .left = LEFT};
  find_series(&c, document->palette);
  lay_out(&c, stands_alone);
  c.file = file;
  const double height = c.bottom + BELOW;
  fputs("<svg ", file);
  if (stands_alone)
    fprintf(file, "xmlns=\"http://www.w3.org/2000/svg\" width=\"%.0f\" height=\"%.0f\" ",
            1.25 * WIDTH, 1.25 * height);
  fprintf(file,
          "viewBox=\"0 0 %d %.0f\" role=\"img\" font-family=\"system-ui, Helvetica, Arial, "
          "sans-serif\" font-size=\"12.5\" fill=\"" INK "\" aria-label=\"",
          WIDTH, height);
  rf_print_escaped(json_string_value(plot->text), file);
  fputs("\">\n<rect width=\"100%\" height=\"100%\" rx=\"6\" fill=\"#fff\"/>\n", file);
  draw_legend(&c, stands_alone ? draw_caption(&c) : 0);
  draw_axes(&c);
  if (plot->plot.kind == RF_BARS)
    draw_bars(&c);
  else
    draw_points(&c);
  fputs("</svg>\n", file);
}
