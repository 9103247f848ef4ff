#include "notices.h"

#include <stdarg.h>
#include <stdio.h>

void notice_add(notice_board *board, notice_kind kind, const char *format, ...) {
    if (__atomic_exchange_n(&board->raised[kind], true, __ATOMIC_RELAXED)) return;
    int32_t index = __atomic_fetch_add(&board->n_added, 1, __ATOMIC_RELAXED);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(board->texts[index], sizeof board->texts[index], format, arguments);
    va_end(arguments);
    __atomic_store_n(&board->written[index], true, __ATOMIC_RELEASE);
}

const char *notice_take(notice_board *board) {
    bool waiting =
        board->n_taken < N_NOTICE_KINDS && __atomic_load_n(&board->written[board->n_taken], __ATOMIC_ACQUIRE);
    return waiting ? board->texts[board->n_taken++] : NULL;
}
