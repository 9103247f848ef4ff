/* A read-only map of a file that survives the file being cut or its disk failing. Where the process
 * would die of SIGBUS, the map reads as zeros instead and is marked as damaged. */
#ifndef NORIA_MAPPING_H
#define NORIA_MAPPING_H

#include <stdbool.h>
#include <stddef.h>

typedef struct file_mapping file_mapping;

/* NULL, with errno, on failure. */
file_mapping *mapping_open(int descriptor, size_t size);
void mapping_close(file_mapping *mapping);
const char *mapping_data(const file_mapping *mapping);
/* Whatever was computed from a damaged map must be thrown away. */
bool mapping_damaged(const file_mapping *mapping);

#endif
