#include "lab/probes/folder.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "lab/report/save.h"

typedef struct file_path {
  char text[PATH_MAX + 64];
} file_path;

static file_path path_of(const rf_folder *folder, const char *name, const char *extension) {
  file_path path;
  snprintf(path.text, sizeof path.text, "%s/%s.%s", folder->path, name, extension);
  return path;
}

static file_path manifest_path(const rf_folder *folder) {
  return path_of(folder, "probes", "json");
}

static json_t *entries(const rf_folder *folder) {
  return json_object_get(folder->manifest.document, "probes");
}

static rafter_status read_manifest(rf_folder *folder, const char *gpu) {
  const file_path path = manifest_path(folder);
  json_error_t error;
  const json_t *found = folder->manifest.document = json_load_file(path.text, 0, &error);
  if (!json_is_object(entries(folder)) || !rf_get_text(found, "gpu") ||
      rf_get_number(found, "format_version") != RF_PROBES_VERSION)
    return RF_FAIL(RAFTER_FILE_ERROR,
                   "%s does not list probes in format version %d; name another folder", path.text,
                   RF_PROBES_VERSION);
  if (strcmp(rf_get_text(found, "gpu"), gpu) == 0) return RAFTER_OK;
  return RF_INVALID("%s holds the results of %s, and this is %s; name another folder", folder->path,
                    rf_get_text(found, "gpu"), gpu);
}

rafter_status rf_folder_open(const char *path, const char *gpu, rf_folder *folder) {
  *folder = (rf_folder){.path = path};
  folder->is_new = access(path, F_OK) != 0;
  RF_TRY(rf_make_folders(path));
  RF_TRY(rf_check_destination(manifest_path(folder).text));
  if (access(manifest_path(folder).text, F_OK) == 0) return read_manifest(folder, gpu);
  folder->manifest.document =
      json_pack("{si ss s{}}", "format_version", RF_PROBES_VERSION, "gpu", gpu, "probes");
  return RAFTER_OK;
}

void rf_folder_close(rf_folder *folder) {
  if (folder->is_new) rmdir(folder->path);
  json_decref(folder->manifest.document);
  folder->manifest.document = NULL;
}

static rafter_status save_entry(rf_folder *folder, const char *probe, json_t *entry) {
  json_object_set_new(entries(folder), probe, entry);
  return rf_save_report(&folder->manifest, RF_JSON, manifest_path(folder).text);
}

rafter_status rf_folder_save(rf_folder *folder, const char *probe, const rf_report *table) {
  static const char *const kept[] = {"timestamp", "seconds", "environment", "summary", "notes"};
  RF_TRY(rf_save_report(table, RF_CSV, path_of(folder, probe, "csv").text));
  json_t *entry = json_pack("{ss}", "status", "measured");
  rf_set_integer(entry, "rows", (int64_t)json_array_size(table->results));
  for (int i = 0; i < RF_COUNT(kept); i++)
    json_object_set(entry, kept[i], json_object_get(table->document, kept[i]));
  return save_entry(folder, probe, entry);
}

rafter_status rf_folder_excuse(rf_folder *folder, const char *probe, const char *status,
                               const char *reason) {
  if (access(path_of(folder, probe, "csv").text, F_OK) == 0) return RAFTER_OK;
  return save_entry(folder, probe,
                    json_pack("{ss so}", "status", status, "reason", rf_json_text("%s", reason)));
}
