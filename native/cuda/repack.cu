/* From a file's rows to the tiles that formats.h describes. */
#include "formats.h"
#include "kernels.h"

namespace {

constexpr int THREADS = 128;

struct RepackArguments {
    struct {
        Repack matrix;
        BlockLayout layout;
        int row_bytes;
    } jobs[NORIA_MAX_PARTS];
};

/* A thread moves one block. */
__global__ void repack_blocks(RepackArguments arguments) {
    await_dependencies();
    const auto &job = in_place(arguments).jobs[blockIdx.y];
    int row_blocks = TILE_COLUMNS / job.layout.values, tile_blocks = STRIP_ROWS * row_blocks;
    int strip_tiles = ceil_div(job.matrix.columns, TILE_COLUMNS);
    size_t index = (size_t)blockIdx.x * THREADS + threadIdx.x;
    int tile = index / tile_blocks, tile_row = index % tile_blocks / row_blocks, block = index % row_blocks;
    int row = tile / strip_tiles * STRIP_ROWS + tile_row;
    if (row >= round_up(job.matrix.rows, STRIP_ROWS)) return;

    int at = (tile % strip_tiles * row_blocks + block) * job.layout.bytes;
    int end = row < job.matrix.rows ? job.row_bytes : 0, place = block_place(tile_row, block, row_blocks);
    const uint8_t *source = job.matrix.source + (size_t)row * job.row_bytes;
    uint8_t *fields = job.matrix.tiles + (size_t)tile * tile_blocks * job.layout.bytes;
    auto byte = [&](int offset) -> uint32_t { return at + offset < end ? source[at + offset] : 0; };
    auto word = [&](int offset) {
        return byte(offset) | byte(offset + 1) << 8 | byte(offset + 2) << 16 | byte(offset + 3) << 24;
    };
    for (int field = 0; field < MOST_FIELDS && job.layout.fields[field]; field++) {
        int size = job.layout.fields[field];
        uint8_t *out = fields + place * size;
        if (size % 16) {
            ROLLED_FOR (int i = 0; i < size; i++) out[i] = byte(i);
        } else {
            ROLLED_FOR (int i = 0; i < size; i += 16)
                *(uint4 *)(out + i) = {word(i), word(i + 4), word(i + 8), word(i + 12)};
        }
        at += size, fields += size * tile_blocks;
    }
}

}  // namespace

void repack(Queue &queue, const Repack *matrices, int count) {
    RepackArguments arguments = {};
    size_t blocks = 0;
    for (int i = 0; i < count; i++) {
        const Repack &m = matrices[i];
        arguments.jobs[i] = {m, layout_of(m.type), (int)row_bytes(m.type, m.columns)};
        blocks = std::max(blocks, tiled_bytes(m.type, m.columns, m.rows) / arguments.jobs[i].layout.bytes);
    }
    queue.launch(repack_blocks, dim3((blocks + THREADS - 1) / THREADS, count), THREADS, 0, arguments);
}
