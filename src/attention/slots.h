/* Numbering the tiles of a batch without knowing its lengths, which only the device does. Each
 * sequence owns a run of slots, at least one for each of its tiles. */
#pragma once

#include "attention/problem.h"

RF_BEGIN_C

/* Rounding each start down and adding a slot for each sequence leaves room for its ragged tile. */
RF_INLINE int rf_first_slot(int sequence, int start, int rows) { return start / rows + sequence; }

RF_INLINE int64_t rf_slot_of_sequence(bool packed, int index, int start, int capacity, int rows) {
  return packed ? rf_first_slot(index, start, rows) : index * rf_ceil_div(capacity, rows);
}

RF_INLINE int64_t rf_slot_count(bool packed, int batch, int capacity, int rows) {
  return rf_slot_of_sequence(packed, batch, capacity, capacity, rows);
}

/* The owner of a slot, in a batch that is not empty. `offsets` is NULL unless it is packed. */
RF_INLINE int rf_sequence_of_slot(const int32_t *offsets, int batch, int capacity, int rows,
                                  int slot) {
  if (!offsets) return slot / ((capacity + rows - 1) / rows);
  int low = 0;
  for (int high = batch - 1; low < high;) {
    const int middle = (low + high + 1) / 2;
    if (rf_first_slot(middle, rf_clamp(offsets[middle], 0, capacity), rows) <= slot)
      low = middle;
    else
      high = middle - 1;
  }
  return low;
}

RF_END_C
