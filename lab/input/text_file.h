/* Reading a text file, however an editor or a spreadsheet saved it.
 *
 * It may be UTF-8, UTF-16 or Latin-1, and "-" is standard input. What comes out is UTF-8 with "\n"
 * for each line's end and a plain space for each no-break one, and has no byte-order mark. */
#pragma once

#include <stdio.h>

#include "core/status.h"

typedef enum rf_encoding { RF_UTF8_OR_LATIN1, RF_UTF16_LITTLE, RF_UTF16_BIG } rf_encoding;

typedef struct rf_text_stream {
  const char *source; /* What messages call it. */
  FILE *file;
  rf_encoding encoding;
  uint32_t previous; /* The latest character. */
  size_t next, end;  /* The part of `bytes` that is yet to be decoded. */
  uint8_t bytes[1 << 14];
} rf_text_stream;

/* Close the stream whatever the status. */
rafter_status rf_text_open(const char *path, rf_text_stream *stream);
rafter_status rf_text_open_memory(const char *source, const char *text, rf_text_stream *stream);
void rf_text_close(rf_text_stream *stream);

/* Appends to the `length` bytes at `text` until its `capacity` is all but used or the stream has
 * ended, and terminates them. */
rafter_status rf_text_fill(rf_text_stream *stream, char *text, size_t capacity, size_t *length);

static inline bool rf_text_ended(const rf_text_stream *stream) {
  return stream->next == stream->end && feof(stream->file);
}

/* All of a file of up to 16 MiB. The caller frees it. */
rafter_status rf_read_text_file(const char *path, char **text);

/* What messages call a file. */
const char *rf_source_name(const char *path);
