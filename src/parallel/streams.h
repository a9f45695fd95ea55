/* What a rank holds of the CUDA runtime: a stream for transfers, events, and a little memory. All
 * of it works on the current device. */
#pragma once

#include "parallel/protocol.h"

RF_BEGIN_C

typedef enum rf_event {
  RF_EVENT_SORTED,
  RF_EVENT_ARRIVED,
  RF_EVENT_COMPUTED,
  RF_EVENT_SETTLED,
  RF_EVENT_FINISHED, /* The latest call outside a graph. */
  RF_EVENTS,
} rf_event;

typedef struct rf_streams {
  rafter_stream transfers;
  void *events[RF_EVENTS];
} rf_streams;

/* Copies `initial` to the device, and clears `mailbox` unless it is NULL. Close them whatever the
 * status. */
rafter_status rf_streams_open(const rf_rank_state *initial, void *mailbox, rf_streams *streams,
                              rf_rank_state **state, rf_board **board);

/* Waits for the work that is queued. */
void rf_streams_drain(const rf_streams *streams);
void rf_streams_close(const rf_streams *streams, rf_rank_state *state, rf_board *board);

rafter_status rf_record(const rf_streams *streams, rf_event event, rafter_stream stream);
rafter_status rf_follow(const rf_streams *streams, rf_event event, rafter_stream stream);

rafter_status rf_is_capturing(rafter_stream stream, bool *capturing);
rafter_status rf_is_idle(rafter_stream stream, bool *idle);
rafter_status rf_queue_fetch(void *to, const void *from, size_t size, rafter_stream stream);

/* Keeps the stream's next kernel from starting before its last one has ended. */
rafter_status rf_queue_separator(rafter_stream stream);

RF_END_C
