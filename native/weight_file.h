/* One of a model's files, open for mapping and for reads with or without the page cache. */
#ifndef NORIA_WEIGHT_FILE_H
#define NORIA_WEIGHT_FILE_H

#include <sys/stat.h>

#include "mapping.h"
#include "notices.h"
#include "weights.h"

typedef struct {
    const char *path;
    notice_board *notices;
    struct stat at_open;
    int buffered, direct; /* descriptors, or -1 */
    bool direct_refused;
    file_mapping *mapping; /* NULL until it is asked for */
} weight_file;

static inline uint64_t align_down(uint64_t offset) { return offset / STAGING_ALIGNMENT * STAGING_ALIGNMENT; }
static inline uint64_t align_up(uint64_t offset) { return align_down(offset + STAGING_ALIGNMENT - 1); }

/* The file needs closing even if this fails. */
noria_status file_open(weight_file *file, const char *path, notice_board *notices, noria_error *error);
void file_close(weight_file *file);
noria_status file_map(weight_file *file, const char **data, noria_error *error);

/* Reads [start, end) to `out`, which has room up to align_up(end). `start` and `out` are aligned.
 * Unless `cached`, the bytes stay out of the page cache. Threads may read at once. */
noria_status file_read(weight_file *file, uint64_t start, uint64_t end, char *out, bool cached, noria_error *error);

/* Fails if what was read or mapped so far may not be what the file held when it was opened. */
noria_status file_check_intact(const weight_file *file, noria_error *error);

#endif
