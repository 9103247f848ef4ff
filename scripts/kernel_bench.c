/* Times one thread's matrix products, from memory. `memory_rate 1` gives their limit.
 *
 *     cc -O2 -Inative scripts/kernel_bench.c .build/lib/libnoria.so -o .build/kernel_bench
 *     LD_LIBRARY_PATH=.build/lib .build/kernel_bench Q4_K,Q8_0 1,4,512 [COLUMNS [MEGABYTES]]
 *
 * NORIA_ISA chooses the tier. The figures are the best of a few rounds. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/kernels.h"
#include "os.h"
#include "types.h"

enum { ROUNDS = 5, TASK_ROWS = 256 };
static const double ROUND_SECONDS = 0.015;

/* Bytes of weights a second. Each round goes on where the last one stopped, so that no cache helps. */
static double product_rate(const cpu_kernels *k, product p, const uint8_t *data, size_t size) {
    size_t task_bytes = TASK_ROWS * row_bytes(p.parts[0].weights.type, p.parts[0].weights.columns), task = 0;
    uint8_t *scratch = os_reserve(k->scratch_bytes);
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        double start = os_seconds(), seconds, done = 0;
        do {
            for (size_t bytes = 0; bytes < 1 << 20; bytes += task_bytes, done += (double)task_bytes) {
                p.parts[0].weights.data = data + task++ % (size / task_bytes) * task_bytes;
                k->multiply(&p, 0, TASK_ROWS, scratch, (const uint8_t *[2]){0});
            }
        } while ((seconds = os_seconds() - start) < ROUND_SECONDS);
        best = MAX(best, done / seconds);
    }
    os_release(scratch, k->scratch_bytes);
    return best;
}

static void time_products(const cpu_kernels *k, uint32_t type, int tokens, int columns, const uint8_t *data,
                          size_t size) {
    size_t stride = k->prepared_bytes(type, columns);
    uint8_t *inputs = os_reserve(stride * tokens);
    float *row = malloc(columns * sizeof(float)), *output = os_reserve(tokens * TASK_ROWS * sizeof(float));
    for (int t = 0; t < tokens; t++) {
        for (int i = 0; i < columns; i++) row[i] = (float)(rand() % 201 - 100);
        k->prepare(type, row, columns, (rms_norm){0}, inputs + t * stride);
    }
    printf("%-8s %4d tokens", noria_type_name(type), tokens);
    for (int packed = 0; packed < 2; packed++) {
        product p = {.parts = {{{NULL, type, columns, TASK_ROWS, packed}, inputs, stride, NULL}},
                     .n_tokens = tokens,
                     .output = output,
                     .output_stride = TASK_ROWS,
                     .scale = 1};
        double rate = product_rate(k, p, data, size), weights = rate / (double)row_bytes(type, columns) * columns;
        printf("   %s %6.1f GB/s %6.1f GMAC/s", packed ? "packed" : "file", rate / 1e9, weights * tokens / 1e9);
    }
    printf("\n");
    free(row);
    os_release(inputs, stride * tokens);
    os_release(output, tokens * TASK_ROWS * sizeof(float));
}

int main(int count, char **arguments) {
    if (count < 3) return fprintf(stderr, "usage: kernel_bench TYPES TOKENS [COLUMNS [MEGABYTES]]\n"), 2;
    const cpu_kernels *k;
    noria_error error;
    if (select_kernels(getenv("NORIA_ISA"), &k, &error)) return fprintf(stderr, "%s\n", error.message), 1;
    int columns = count > 3 ? atoi(arguments[3]) : 2048;
    size_t size = (size_t)(count > 4 ? atoi(arguments[4]) : 256) << 20;
    if (columns < 1 || columns % 256 || size < TASK_ROWS * sizeof(float) * (size_t)columns)
        return fprintf(stderr, "COLUMNS must be a multiple of 256, and MEGABYTES at least COLUMNS / 1024\n"), 2;
    /* These bytes make ordinary numbers wherever a type keeps a scale. */
    uint8_t *data = os_reserve(size);
    for (size_t i = 0; i < size; i++) data[i] = (uint8_t)(0x30 + i % 11);
    for (char *name = strtok(arguments[1], ","); name; name = strtok(NULL, ",")) {
        uint32_t type = 0;
        while (type < 256 && !(noria_type_supported(type) && !strcmp(noria_type_name(type), name))) type++;
        if (type == 256) return fprintf(stderr, "unknown type %s\n", name), 2;
        for (char *list = arguments[2]; *list; list += *list == ',') {
            int tokens = (int)strtol(list, &list, 10);
            if (tokens < 1) return fprintf(stderr, "TOKENS must be positive numbers, with commas\n"), 2;
            time_products(k, type, tokens, columns, data, size);
        }
    }
    return 0;
}
