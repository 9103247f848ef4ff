/* A back end in use: the CPU's, or a GPU plug-in's. */
#ifndef NORIA_DEVICE_H
#define NORIA_DEVICE_H

#include "backend.h"

typedef struct {
    const backend_api *api;
    backend *instance; /* NULL where no operation is placed */
    backend_setup setup;
} device;

/* `setup` needs no tile size. */
noria_status device_open(device *d, noria_place place, backend_setup setup, noria_error *error);
void device_close(device *d);

#endif
