/* The GGUF header parser. It trusts nothing in the file. The header is read and not mapped, so that
 * a file cut later on cannot raise SIGBUS. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "error.h"
#include "noria.h"
#include "type_table.h"

/* Each limit is several times what the largest real models need. docs/models.md states them. */
enum {
    MAX_HEADER_BYTES = 128 << 20,
    MAX_ENTRIES = 1 << 16,
    MAX_TENSORS = 1 << 16,
    MAX_ARRAY_LENGTH = 1 << 21,
    MAX_NAME_BYTES = 1024,
    MAX_RANK = 4,
    DEFAULT_ALIGNMENT = 32,
    READ_AHEAD_BYTES = 256 << 10
};

enum { VALUE_UINT32 = 4, VALUE_STRING = 8, VALUE_ARRAY = 9, VALUE_TYPES = 13 };
/* For a string, the bytes of its length. */
static const uint8_t VALUE_BYTES[VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

struct noria_gguf {
    char *header;
    uint64_t n_entries, n_tensors;
    noria_gguf_entry *entries;
    noria_gguf_tensor *tensors;
};

typedef struct {
    int descriptor;
    char *bytes; /* room for `capacity` bytes, of which `filled` have been read and `position` parsed */
    uint64_t file_size, capacity, filled, position;
    const char *section; /* for messages */
    noria_error *error;
} reader;

/* The arguments of a "%.*s". Names are at most MAX_NAME_BYTES long. */
#define SHOWN(name) (int)((name).size < 100 ? (name).size : 100), (name).data

static uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }
static uint64_t aligned(uint64_t size, uint64_t alignment) { return (size + alignment - 1) & ~(alignment - 1); }

static noria_status read_more(reader *in, uint64_t size) {
    if (size > in->file_size - in->position)
        return fail(in->error, "the file is cut short or damaged: its %s runs past the end, at %" PRIu64 " bytes",
                    in->section, in->file_size);
    if (size > in->capacity - in->position)
        return fail(in->error, "the file is damaged: its %s runs past the limit of %d MiB", in->section,
                    MAX_HEADER_BYTES >> 20);
    uint64_t end = smaller(in->position + size + READ_AHEAD_BYTES, in->capacity);
    while (in->filled < end) {
        ssize_t got = pread(in->descriptor, in->bytes + in->filled, end - in->filled, (off_t)in->filled);
        if (got == 0) return fail(in->error, "the file was cut short while it was read");
        if (got < 0 && errno != EINTR) return fail(in->error, "%s", strerror(errno));
        if (got > 0) in->filled += (uint64_t)got;
    }
    return NORIA_OK;
}

/* Makes the next `size` bytes available. */
static inline noria_status need(reader *in, uint64_t size) {
    return size <= in->filled - in->position ? NORIA_OK : read_more(in, size);
}

static inline noria_status take_number(reader *in, void *out, uint64_t size) {
    TRY(need(in, size));
    memcpy(out, in->bytes + in->position, size);
    in->position += size;
    return NORIA_OK;
}
#define TAKE(in, variable) TRY(take_number(in, &(variable), sizeof(variable)))

static inline noria_status skip(reader *in, uint64_t size) {
    TRY(need(in, size));
    in->position += size;
    return NORIA_OK;
}

static noria_status take_name(reader *in, noria_bytes *name) {
    TAKE(in, name->size);
    if (name->size == 0 || name->size > MAX_NAME_BYTES)
        return fail(in->error, "the file is damaged: its %s holds a name of %" PRIu64 " bytes (the limit is %d)",
                    in->section, name->size, MAX_NAME_BYTES);
    name->data = in->bytes + in->position;
    return skip(in, name->size);
}

/* What a file that begins with these bytes is, or NULL. */
static const char *recognize(const char *start, uint64_t size) {
    static const struct {
        const char *prefix, *description;
    } KINDS[] = {
        {"version https://git-lfs", "a Git LFS pointer (`git lfs pull` fetches the real file)"},
        {"<", "an HTML or XML page (the download link may have led to a web page)"},
        {"{", "JSON text"},
        {"PK\x03\x04", "a zip archive or a PyTorch checkpoint"},
        {"\x1f\x8b", "a gzip archive"},
        {"lmgg", "an old GGML file"},
        {"fmgg", "an old GGML file"},
        {"tjgg", "an old GGML file"},
    };
    if (size > 10 && memcmp(start + 4, "\0\0\0\0{\"", 6) == 0) return "a safetensors file (name its folder)";
    if (size >= 8 && memcmp(start, "\0\0\0\0\0\0\0\0", 8) == 0) return "zeros (an unfinished download?)";
    uint64_t first = size >= 3 && memcmp(start, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    while (first < size && memchr(" \t\r\n", start[first], 4)) first++;
    for (size_t i = 0; i < sizeof KINDS / sizeof *KINDS; i++) {
        size_t length = strlen(KINDS[i].prefix);
        if (length <= size - first && memcmp(start + first, KINDS[i].prefix, length) == 0) return KINDS[i].description;
    }
    return NULL;
}

static noria_status check_magic(reader *in) {
    uint64_t size = smaller(in->file_size, 256);
    TRY(need(in, size));
    if (memcmp(in->bytes, "GGUF", smaller(size, 4)) == 0) return skip(in, 4);
    const char *kind = recognize(in->bytes, size);
    return kind ? fail(in->error, "this is not a GGUF file but %s", kind) : fail(in->error, "this is not a GGUF file");
}

static noria_status parse_counts(reader *in, noria_gguf *file) {
    uint32_t version;
    TAKE(in, version);
    if (version == 2u << 24 || version == 3u << 24) return fail(in->error, "big-endian GGUF is not supported");
    if (version != 2 && version != 3)
        return fail(in->error, "GGUF version %" PRIu32 " is not supported (versions 2 and 3 are)", version);
    TAKE(in, file->n_tensors);
    TAKE(in, file->n_entries);
    if (file->n_tensors > MAX_TENSORS)
        return fail(in->error, "the file is damaged: it declares %" PRIu64 " tensors (the limit is %d)",
                    file->n_tensors, MAX_TENSORS);
    if (file->n_entries > MAX_ENTRIES)
        return fail(in->error, "the file is damaged: it declares %" PRIu64 " metadata entries (the limit is %d)",
                    file->n_entries, MAX_ENTRIES);
    return NORIA_OK;
}

static noria_status parse_entry(reader *in, noria_gguf_entry *entry) {
    TRY(take_name(in, &entry->key));
    TAKE(in, entry->type);
    entry->count = 1;
    entry->is_array = entry->type == VALUE_ARRAY;
    if (entry->is_array) {
        TAKE(in, entry->type);
        TAKE(in, entry->count);
    }
    if (entry->type == VALUE_ARRAY)
        return fail(in->error, "%.*s is an array of arrays, which is not supported", SHOWN(entry->key));
    if (entry->type >= VALUE_TYPES)
        return fail(in->error, "the file is damaged: %.*s has the unknown value type %" PRIu32, SHOWN(entry->key),
                    entry->type);
    if (entry->count > MAX_ARRAY_LENGTH)
        return fail(in->error, "the file is damaged: %.*s declares %" PRIu64 " elements (the limit is %d)",
                    SHOWN(entry->key), entry->count, MAX_ARRAY_LENGTH);

    uint64_t start = in->position;
    if (entry->type == VALUE_STRING) {
        for (uint64_t i = 0, length; i < entry->count; i++) {
            TAKE(in, length);
            TRY(skip(in, length));
        }
    } else {
        TRY(skip(in, entry->count * VALUE_BYTES[entry->type]));
    }
    entry->value = (noria_bytes){in->bytes + start, in->position - start};
    return NORIA_OK;
}

static noria_status find_alignment(const noria_gguf *file, uint32_t *alignment, noria_error *error) {
    static const char KEY[] = "general.alignment";
    *alignment = DEFAULT_ALIGNMENT;
    for (const noria_gguf_entry *entry = file->entries; entry < file->entries + file->n_entries; entry++) {
        if (entry->key.size != strlen(KEY) || memcmp(entry->key.data, KEY, strlen(KEY)) != 0) continue;
        if (entry->is_array || entry->type != VALUE_UINT32) return fail(error, "%s is not a uint32", KEY);
        memcpy(alignment, entry->value.data, sizeof *alignment);
        if (*alignment < 8 || (*alignment & (*alignment - 1)))
            return fail(error, "%s is %" PRIu32 ", not a power of two from 8 up", KEY, *alignment);
    }
    return NORIA_OK;
}

static noria_status measure_tensor(noria_gguf_tensor *tensor, noria_error *error) {
    const uint64_t most_values = UINT64_C(1) << 48; /* keeps every later product and sum in range */
    uint64_t values = 1;
    for (int i = 0; i < MAX_RANK; i++) {
        if (tensor->shape[i] > most_values || __builtin_mul_overflow(values, tensor->shape[i], &values) ||
            values > most_values)
            return fail(error, "the file is damaged: tensor %.*s has an impossibly large shape", SHOWN(tensor->name));
    }
    const type_layout *layout = find_type_layout(tensor->type);
    if (!layout) return NORIA_OK;
    if (tensor->shape[0] % layout->block_values)
        return fail(error, "the file is damaged: tensor %.*s has rows of %" PRIu64 " values, not whole %s blocks",
                    SHOWN(tensor->name), tensor->shape[0], layout->name);
    tensor->size = values / layout->block_values * layout->block_bytes;
    return NORIA_OK;
}

static noria_status parse_tensor(reader *in, noria_gguf_tensor *tensor) {
    TRY(take_name(in, &tensor->name));
    TAKE(in, tensor->rank);
    if (tensor->rank > MAX_RANK)
        return fail(in->error, "the file is damaged: tensor %.*s has %" PRIu32 " dimensions (the limit is %d)",
                    SHOWN(tensor->name), tensor->rank, MAX_RANK);
    for (uint32_t i = 0; i < MAX_RANK; i++) {
        tensor->shape[i] = 1;
        if (i < tensor->rank) TAKE(in, tensor->shape[i]);
    }
    TAKE(in, tensor->type);
    TAKE(in, tensor->offset);
    return measure_tensor(tensor, in->error);
}

/* Makes the offsets count from the start of the file, and checks them against its size. */
static noria_status place_tensors(const reader *in, noria_gguf *file, uint32_t alignment) {
    uint64_t data_start = aligned(in->position, alignment), end = 0;
    for (noria_gguf_tensor *tensor = file->tensors; tensor < file->tensors + file->n_tensors; tensor++) {
        if (tensor->offset % alignment || tensor->offset > INT64_MAX / 2)
            return fail(in->error, "the file is damaged: tensor %.*s has the impossible offset %" PRIu64,
                        SHOWN(tensor->name), tensor->offset);
        tensor->offset += data_start;
        if (tensor->offset + tensor->size > end) end = tensor->offset + tensor->size;
    }
    /* Writers pad the last tensor fully or not at all. */
    if (in->file_size != end && in->file_size < aligned(end, alignment))
        return fail(in->error,
                    "the file is cut short (an unfinished download?): it has %" PRIu64
                    " bytes and its tensors need %" PRIu64,
                    in->file_size, aligned(end, alignment));
    return NORIA_OK;
}

static noria_status parse(reader *in, noria_gguf *file) {
    struct stat status;
    if (in->descriptor < 0 || fstat(in->descriptor, &status) != 0) return fail(in->error, "%s", strerror(errno));
    if (!S_ISREG(status.st_mode)) return fail(in->error, "this is not a regular file");
    if (status.st_size == 0) return fail(in->error, "the file is empty");
    in->file_size = (uint64_t)status.st_size;
    in->capacity = smaller(in->file_size, MAX_HEADER_BYTES);
    in->bytes = file->header = malloc(in->capacity); /* only the pages that are read into get committed */
    if (!in->bytes) return fail(in->error, "out of memory");

    in->section = "header";
    TRY(check_magic(in));
    TRY(parse_counts(in, file));
    file->entries = calloc(file->n_entries + 1, sizeof *file->entries);
    file->tensors = calloc(file->n_tensors + 1, sizeof *file->tensors);
    if (!file->entries || !file->tensors) return fail(in->error, "out of memory");

    in->section = "metadata";
    for (uint64_t i = 0; i < file->n_entries; i++) TRY(parse_entry(in, &file->entries[i]));
    uint32_t alignment;
    TRY(find_alignment(file, &alignment, in->error));

    in->section = "tensor table";
    for (uint64_t i = 0; i < file->n_tensors; i++) TRY(parse_tensor(in, &file->tensors[i]));
    return place_tensors(in, file, alignment);
}

noria_gguf *noria_gguf_open(const char *path, noria_error *error) {
    noria_gguf *file = calloc(1, sizeof *file);
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    reader in = {.descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), .error = error};
    noria_status status = file ? parse(&in, file) : fail(error, "out of memory");
    if (in.descriptor >= 0) close(in.descriptor);
    if (status == NORIA_OK) return file;
    noria_gguf_close(file);
    return NULL;
}

void noria_gguf_close(noria_gguf *file) {
    if (!file) return;
    free(file->header);
    free(file->entries);
    free(file->tensors);
    free(file);
}

const noria_gguf_entry *noria_gguf_entries(const noria_gguf *file, uint64_t *count) {
    *count = file->n_entries;
    return file->entries;
}

const noria_gguf_tensor *noria_gguf_tensors(const noria_gguf *file, uint64_t *count) {
    *count = file->n_tensors;
    return file->tensors;
}

uint64_t noria_gguf_join_strings(const noria_gguf_entry *entry, char separator, char *out) {
    if (entry->type != VALUE_STRING) return 0;
    const char *next = entry->value.data;
    uint64_t written = 0;
    for (uint64_t i = 0, length; i < entry->count; i++) {
        memcpy(&length, next, sizeof length);
        memcpy(out + written, next + sizeof length, length);
        next += sizeof length + length;
        written += length;
        out[written++] = separator;
    }
    return written;
}
