#include "lab/predict/platform.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_SPELLINGS = 1024 };

rafter_status rf_platforms_load(const char *facts_path, rf_family family,
                                rf_platforms **platforms) {
  *platforms = calloc(1, sizeof **platforms);
  if (!*platforms) return RF_FAIL(RAFTER_OUT_OF_MEMORY, "there is no memory for the GPUs");
  (*platforms)->family = family;
  (*platforms)->constants = json_array();
  (*platforms)->index_by_spelling = json_object();
  return rf_facts_load(facts_path, &(*platforms)->facts);
}

void rf_platforms_free(rf_platforms *platforms) {
  if (!platforms) return;
  rf_facts_free(platforms->facts);
  json_decref(platforms->constants);
  json_decref(platforms->index_by_spelling);
  free(platforms);
}

static rafter_status find_or_make(rf_platforms *platforms, const char *name, int *index) {
  rf_target target;
  const rf_sheet *named = NULL;
  RF_TRY(rf_find_target(platforms->facts, name, platforms->family, &target));
  RF_TRY(rf_use_constants(platforms->constants, &target));
  if (rf_find_sheet(platforms->facts, name, &named) != RAFTER_OK) named = target.sheet;
  for (*index = 0; *index < platforms->count; ++*index)
    if (platforms->made[*index].name == named->name) return RAFTER_OK;
  platforms->made[platforms->count++] =
      (rf_platform){named->name, target, rf_fabric_of(platforms->facts, named)};
  return RAFTER_OK;
}

rafter_status rf_find_platform(rf_platforms *platforms, const char *name,
                               const rf_platform **platform) {
  const json_t *known = json_object_get(platforms->index_by_spelling, name);
  int index = (int)json_integer_value(known);
  if (!known) RF_TRY(find_or_make(platforms, name, &index));
  if (!known && json_object_size(platforms->index_by_spelling) < MOST_SPELLINGS)
    rf_set_integer(platforms->index_by_spelling, name, index);
  *platform = &platforms->made[index];
  return RAFTER_OK;
}

static void select_once(rf_selection *selection, const rf_platform *platform) {
  for (int i = 0; i < selection->count; i++)
    if (selection->platforms[i] == platform) return;
  selection->platforms[selection->count++] = platform;
}

rafter_status rf_select_platforms(rf_platforms *platforms, const char *list,
                                  rf_selection *selection) {
  json_t *names = rf_split(list, ',');
  rafter_status status = RAFTER_OK;
  for (size_t i = 0; status == RAFTER_OK && i < json_array_size(names); i++) {
    const rf_platform *platform = NULL;
    status = rf_find_platform(platforms, json_string_value(json_array_get(names, i)), &platform);
    if (status == RAFTER_OK) select_once(selection, platform);
  }
  json_decref(names);
  return status;
}

rf_text rf_local_gpu_name(void) {
  rf_text name = {""};
  rf_gpu gpu;
  if (rf_gpu_query(0, &gpu) == RAFTER_OK) snprintf(name.text, sizeof name.text, "%s", gpu.name);
  return name;
}
