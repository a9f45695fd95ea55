#include "lab/input/text_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_FILE = 16 << 20, LONGEST_CHARACTER = 4 };
enum { BYTE_ORDER_MARK = 0xFEFF, REPLACEMENT = 0xFFFD };

const char *rf_source_name(const char *path) { return strcmp(path, "-") ? path : "standard input"; }

static rafter_status cannot_read(const char *source) {
  return RF_FAIL(RAFTER_FILE_ERROR, "%s: %s", source, strerror(errno));
}

/* Makes sure that `bytes` holds a whole character, unless the file ends before. */
static rafter_status read_bytes(rf_text_stream *s) {
  if (s->end - s->next >= LONGEST_CHARACTER || feof(s->file)) return RAFTER_OK;
  s->end -= s->next;
  memmove(s->bytes, s->bytes + s->next, s->end);
  s->next = 0;
  s->end += fread(s->bytes + s->end, 1, sizeof s->bytes - s->end, s->file);
  return ferror(s->file) ? cannot_read(s->source) : RAFTER_OK;
}

static rafter_status start(const char *source, FILE *file, rf_text_stream *s) {
  *s = (rf_text_stream){.source = source, .file = file};
  if (!file) return cannot_read(source);
  RF_TRY(read_bytes(s));
  if (s->end < 2) return RAFTER_OK;
  const uint8_t first = s->bytes[0];
  const uint8_t second = s->bytes[1];
  if ((first == 0xFF && second == 0xFE) || (first && !second)) s->encoding = RF_UTF16_LITTLE;
  if ((first == 0xFE && second == 0xFF) || (!first && second)) s->encoding = RF_UTF16_BIG;
  return RAFTER_OK;
}

rafter_status rf_text_open(const char *path, rf_text_stream *stream) {
  /* NOLINTNEXTLINE(clang-analyzer-unix.Stream): rf_text_close closes it. */
  return start(rf_source_name(path), strcmp(path, "-") ? fopen(path, "rb") : stdin, stream);
}

rafter_status rf_text_open_memory(const char *source, const char *text, rf_text_stream *stream) {
  return start(source, fmemopen((void *)text, strlen(text), "rb"), stream);
}

void rf_text_close(rf_text_stream *stream) {
  if (stream->file && stream->file != stdin) fclose(stream->file);
  stream->file = NULL;
}

static uint32_t next_utf16_unit(rf_text_stream *s) {
  const uint8_t *unit = s->bytes + s->next;
  const bool is_cut = s->end - s->next < 2;
  s->next = is_cut ? s->end : s->next + 2;
  if (is_cut) return REPLACEMENT;
  return s->encoding == RF_UTF16_LITTLE ? unit[0] | unit[1] << 8 : unit[1] | unit[0] << 8;
}

static bool is_surrogate(uint32_t unit) { return unit >= 0xD800 && unit <= 0xDFFF; }

static uint32_t next_utf16(rf_text_stream *s) {
  const uint32_t high = next_utf16_unit(s);
  if (!is_surrogate(high)) return high;
  const uint32_t low = high < 0xDC00 ? next_utf16_unit(s) : 0;
  return low >> 10 == 0xDC00 >> 10 ? 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF)) : REPLACEMENT;
}

static int following_bytes(uint32_t character) {
  return (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
}

/* A byte that starts no valid sequence of UTF-8 is Latin-1. */
static uint32_t next_utf8_or_latin1(rf_text_stream *s) {
  const uint32_t lead = s->bytes[s->next++];
  if (lead < 0xC0 || lead > 0xF4) return lead;
  const int following = lead < 0xE0 ? 1 : lead < 0xF0 ? 2 : 3;
  uint32_t character = lead & 0x3FU >> following;
  for (size_t at = s->next; at < s->next + following; at++) {
    if (at == s->end || (s->bytes[at] & 0xC0) != 0x80) return lead;
    character = character << 6 | (s->bytes[at] & 0x3F);
  }
  if (following_bytes(character) != following || is_surrogate(character) || character > 0x10FFFF)
    return lead;
  s->next += following;
  return character;
}

static char *put_utf8(char *out, uint32_t character) {
  static const uint32_t lead[] = {0, 0xC0, 0xE0, 0xF0};
  const int following = following_bytes(character);
  *out++ = (char)(lead[following] | character >> 6 * following);
  for (int i = following - 1; i >= 0; i--) *out++ = (char)(0x80 | (character >> 6 * i & 0x3F));
  return out;
}

rafter_status rf_text_fill(rf_text_stream *stream, char *text, size_t capacity, size_t *length) {
  char *out = text + *length;
  while (out + LONGEST_CHARACTER < text + capacity) {
    RF_TRY(read_bytes(stream));
    if (stream->next == stream->end) break;
    const uint32_t character =
        stream->encoding == RF_UTF8_OR_LATIN1 ? next_utf8_or_latin1(stream) : next_utf16(stream);
    if (character == 0)
      return RF_FAIL(RAFTER_FILE_ERROR, "%s is not text; save it as plain text", stream->source);
    if (character == 0xA0 || character == 0x202F)
      *out++ = ' ';
    else if (character == '\r')
      *out++ = '\n';
    else if (character != BYTE_ORDER_MARK && !(character == '\n' && stream->previous == '\r'))
      out = put_utf8(out, character);
    stream->previous = character;
  }
  *out = '\0';
  *length = (size_t)(out - text);
  return RAFTER_OK;
}

static rafter_status read_all(rf_text_stream *stream, char *text) {
  if (!text) return RF_FAIL(RAFTER_OUT_OF_MEMORY, "no memory to read %s", stream->source);
  size_t length = 0;
  RF_TRY(rf_text_fill(stream, text, LARGEST_FILE, &length));
  if (rf_text_ended(stream)) return RAFTER_OK;
  return RF_FAIL(RAFTER_FILE_ERROR, "%s is larger than %d MiB, which is the limit", stream->source,
                 LARGEST_FILE >> 20);
}

rafter_status rf_read_text_file(const char *path, char **text) {
  rf_text_stream stream;
  *text = malloc(LARGEST_FILE);
  rafter_status status = rf_text_open(path, &stream);
  if (status == RAFTER_OK) status = read_all(&stream, *text);
  rf_text_close(&stream);
  if (status == RAFTER_OK) return RAFTER_OK;
  free(*text);
  *text = NULL;
  return status;
}
