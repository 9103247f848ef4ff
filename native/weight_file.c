#include "weight_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "error.h"
#include "os.h"

static bool is_same_file(int descriptor, const struct stat *expected) {
    struct stat actual;
    return fstat(descriptor, &actual) == 0 && actual.st_dev == expected->st_dev && actual.st_ino == expected->st_ino;
}

noria_status file_open(weight_file *file, const char *path, notice_board *notices, noria_error *error) {
    *file = (weight_file){.path = path, .notices = notices, .direct = -1};
    file->buffered = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not hang the open */
    if (file->buffered < 0 || fstat(file->buffered, &file->at_open) != 0)
        return fail(error, "cannot open %s: %s", path, strerror(errno));
    if (!S_ISREG(file->at_open.st_mode)) return fail(error, "%s is not a regular file", path);
    file->direct = os_open_direct(path);
    if (file->direct >= 0 && !is_same_file(file->direct, &file->at_open))
        return fail(error, "%s was replaced while it was being opened", path);
    return NORIA_OK;
}

void file_close(weight_file *file) {
    mapping_close(file->mapping);
    if (file->buffered >= 0) close(file->buffered);
    if (file->direct >= 0) close(file->direct);
}

noria_status file_map(weight_file *file, const char **data, noria_error *error) {
    if (!file->mapping) file->mapping = mapping_open(file->buffered, (size_t)file->at_open.st_size);
    if (!file->mapping) return fail(error, "cannot map %s: %s; try --no-mmap", file->path, strerror(errno));
    *data = mapping_data(file->mapping);
    return NORIA_OK;
}

static void refuse_direct(weight_file *file) {
    if (__atomic_exchange_n(&file->direct_refused, true, __ATOMIC_RELAXED)) return;
    os_stop_read_ahead(file->buffered); /* it would stay in the page cache */
    notice_add(file->notices, NOTICE_NO_DIRECT_IO, "direct I/O was refused for %s, so reads are buffered", file->path);
}

static noria_status cut_short(const weight_file *file, noria_error *error) {
    return fail(error, "%s was cut short while in use", file->path);
}

noria_status file_read(weight_file *file, uint64_t start, uint64_t end, char *out, bool cached, noria_error *error) {
    if (!cached && file->direct < 0) refuse_direct(file);
    bool used_page_cache = false;
    for (uint64_t at = start; at < end;) {
        bool direct = !cached && !__atomic_load_n(&file->direct_refused, __ATOMIC_RELAXED);
        uint64_t stop = align_up(end);
        if (direct && at != align_down(at)) { /* a short read left us between two sectors */
            direct = false;
            stop = align_up(at);
        }
        ssize_t count = pread(direct ? file->direct : file->buffered, out + (at - start), stop - at, (off_t)at);
        used_page_cache |= !direct;
        if (count > 0)
            at += (uint64_t)count;
        else if (count == 0)
            return cut_short(file, error);
        else if (direct && errno == EINVAL) /* some file systems accept the flag and refuse the read */
            refuse_direct(file);
        else if (errno != EINTR)
            return fail(error, "cannot read %s at byte %llu: %s", file->path, (unsigned long long)at, strerror(errno));
    }
    if (used_page_cache && !cached) os_drop_cached(file->buffered, start, align_up(end) - start);
    return NORIA_OK;
}

noria_status file_check_intact(const weight_file *file, noria_error *error) {
    struct stat now;
    if (fstat(file->buffered, &now) != 0) return fail(error, "cannot read %s: %s", file->path, strerror(errno));
    if (now.st_size < file->at_open.st_size) return cut_short(file, error);
    if (os_modified_nanoseconds(&now) != os_modified_nanoseconds(&file->at_open))
        return fail(error, "%s was changed while in use", file->path);
    if (file->mapping && mapping_damaged(file->mapping))
        return fail(error, "cannot read %s: %s", file->path, strerror(EIO));
    return NORIA_OK;
}
