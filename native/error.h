#ifndef NORIA_ERROR_H
#define NORIA_ERROR_H

#include <stdarg.h>
#include <stdio.h>

#include "noria.h"

/* Fills in the message and returns NORIA_FAILED, so that a caller can `return fail(...)`. */
__attribute__((format(printf, 2, 3))) static inline noria_status fail(noria_error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return NORIA_FAILED;
}

static inline noria_status out_of_memory(noria_error *error) { return fail(error, "out of memory"); }

#define TRY(call)                                \
    do {                                         \
        noria_status status_ = (call);           \
        if (status_ != NORIA_OK) return status_; \
    } while (0)

static inline bool is_cancelled(const noria_control *control) {
    return __atomic_load_n(&control->cancel, __ATOMIC_RELAXED) != 0;
}

/* In a step, a unit is one operation on one row of the tile. A back end may report them as it goes. */
static inline void add_progress(noria_control *control, uint64_t units) {
    __atomic_fetch_add(&control->done, units, __ATOMIC_RELAXED);
}

static inline void set_progress(noria_control *control, uint64_t done, uint64_t total) {
    __atomic_store_n(&control->done, done, __ATOMIC_RELAXED);
    __atomic_store_n(&control->total, total, __ATOMIC_RELAXED);
}

#endif
