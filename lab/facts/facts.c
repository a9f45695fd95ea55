#include "lab/facts/facts.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lab/built_in.h"
#include "lab/facts/derive.h"
#include "lab/facts/read.h"
#include "lab/input/csv.h"
#include "lab/input/text_file.h"

#define FACTS_TABLE "data/facts.csv"

const rf_choice rf_standings[] = {{"vendor", RF_VENDOR},     {"measured", RF_MEASURED},
                                  {"derived", RF_DERIVED},   {"second-hand", RF_SECOND_HAND},
                                  {"disputed", RF_DISPUTED}, {0}};

static rafter_status read_user_file(rf_facts *facts, const char *path) {
  char *text = NULL;
  RF_TRY(rf_read_text_file(path, &text));
  const rafter_status status = rf_read_facts(facts, rf_source_name(path), text, RF_USER_FILE);
  free(text);
  return status;
}

rafter_status rf_facts_load(const char *path, rf_facts **facts) {
  *facts = calloc(1, sizeof **facts);
  if (!*facts) return RF_FAIL(RAFTER_OUT_OF_MEMORY, "there is no memory for the facts");
  (*facts)->texts = json_array();
  RF_TRY(rf_read_facts(*facts, FACTS_TABLE, rf_built_in_text(FACTS_TABLE), RF_BUILT_IN));
  if (path) RF_TRY(read_user_file(*facts, path));
  return rf_derive_facts(*facts);
}

void rf_facts_free(rf_facts *facts) {
  if (facts) json_decref(facts->texts);
  free(facts);
}

static void drop_prefix(char *text, const char *prefix) {
  const size_t length = strlen(prefix);
  if (strncmp(text, prefix, length) == 0) memmove(text, text + length, strlen(text + length) + 1);
}

static rf_text bare_name(const char *name) {
  rf_text bare = {""};
  size_t length = 0;
  for (const unsigned char *c = (const unsigned char *)name; *c; c++)
    if (!ispunct(*c) && !isspace(*c) && length + 1 < sizeof bare.text)
      bare.text[length++] = (char)tolower(*c);
  if (length > 3 && strcmp(bare.text + length - 3, "sxm") == 0) bare.text[length - 3] = '\0';
  drop_prefix(bare.text, "nvidia");
  drop_prefix(bare.text, "geforce");
  return bare;
}

bool rf_same_gpu(const char *a, const char *b) {
  return strcmp(bare_name(a).text, bare_name(b).text) == 0;
}

rafter_status rf_find_sheet(const rf_facts *facts, const char *name, const rf_sheet **sheet) {
  rf_name_list names = {""};
  for (int i = 0; i < facts->count; i++) {
    *sheet = &facts->sheets[i];
    if (rf_same_gpu((*sheet)->name, name)) return RAFTER_OK;
    rf_list_name(&names, (*sheet)->name);
  }
  return RF_INVALID("\"%.80s\" is no known GPU or system; add it with --facts, or take one of %s",
                    name, names.text);
}

const rf_fact *rf_used_fact(const rf_sheet *sheet, rf_topic topic) {
  const rf_fact *used = NULL;
  for (const rf_fact *fact = sheet->facts; fact < sheet->facts + sheet->count; fact++) {
    if (!rf_same_topic(fact->topic, topic) || fact->standing == RF_DISPUTED) continue;
    /* "unknown" sets the stated rows aside, and lets the figure be derived. */
    if (!used || fact->origin < used->origin || (isnan(used->value) && fact->origin >= RF_SOLVED))
      used = fact;
  }
  return used;
}

double rf_value(const rf_sheet *sheet, rf_topic topic) {
  const rf_fact *fact = rf_used_fact(sheet, topic);
  return fact ? fact->value : NAN;
}
