/* Things that the user should hear once, though the run goes on. Any thread may add one. */
#ifndef NORIA_NOTICES_H
#define NORIA_NOTICES_H

#include "noria.h"

typedef enum { NOTICE_NO_DIRECT_IO, NOTICE_NO_LOCK, NOTICE_NO_PINNING, NOTICE_NO_NCCL, N_NOTICE_KINDS } notice_kind;

/* Starts zeroed. */
typedef struct {
    bool raised[N_NOTICE_KINDS], written[N_NOTICE_KINDS];
    char texts[N_NOTICE_KINDS][sizeof(noria_error)]; /* oldest first */
    int32_t n_added, n_taken;
} notice_board;

/* Does nothing if one of this kind was added before. */
__attribute__((format(printf, 3, 4))) void notice_add(notice_board *board, notice_kind kind, const char *format, ...);
const char *notice_take(notice_board *board);

#endif
