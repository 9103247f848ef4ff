#include "store.h"

/* A direct read starts at the sector boundary before the matrix and ends at the one after it. */
uint64_t noria_slot_bytes(uint64_t matrix_bytes) { return align_up(matrix_bytes) + STAGING_ALIGNMENT; }
