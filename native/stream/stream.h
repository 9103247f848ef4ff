/* Streamed experts: from the disk through host memory, and through a GPU's, to a back end. */
#ifndef NORIA_STREAM_H
#define NORIA_STREAM_H

#include "device.h"
#include "store.h"

typedef struct expert_stream expert_stream;

/* `devices` are open, and must be closed before the stream is, since they may be reading its memory.
 * The stream needs closing even if this fails. */
noria_status stream_open(const schedule *plan, device devices[N_PLACES], notice_board *notices, expert_stream **out,
                         noria_error *error);
void stream_close(expert_stream *s);

/* Runs a streamed experts operation over the whole of a step. */
noria_status stream_run(expert_stream *s, int32_t op, const noria_batch *batch, tile step, noria_error *error);
/* Stops reading for a step that failed or was cancelled. */
void stream_abandon(expert_stream *s);
noria_stats stream_stats(const expert_stream *s);

#endif
