#include "device.h"

#include <dlfcn.h>

#include "error.h"

/* A plug-in is never unloaded: GPU runtimes leave threads and exit handlers behind. */
static noria_status load_plugin(const char *path, const backend_api **api, noria_error *error) {
    if (!path) return fail(error, "no GPU plug-in was named");
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return fail(error, "cannot load the GPU plug-in: %s", dlerror());
    *api = dlsym(library, "noria_gpu_backend");
    return *api ? NORIA_OK : fail(error, "%s is not a GPU plug-in of Noria", path);
}

noria_status noria_gpu_describe(const char *plugin, int32_t index, noria_gpu *out, noria_error *error) {
    const backend_api *api = NULL;
    TRY(load_plugin(plugin, &api, error));
    return api->describe(index, out, error);
}

noria_status device_open(device *d, noria_place place, backend_setup setup, noria_error *error) {
    *d = (device){.api = &noria_cpu_backend, .setup = setup};
    if (place == NORIA_ON_GPU) TRY(load_plugin(setup.settings->gpu_plugin, &d->api, error));
    int32_t max_rows = setup.settings->max_rows;
    d->setup.tile_rows = d->api->tile_rows < max_rows ? d->api->tile_rows : max_rows;
    backend *instance = NULL;
    TRY(d->api->open(&d->setup, &instance, error));
    d->instance = instance;
    return NORIA_OK;
}

void device_close(device *d) {
    if (d->instance) d->api->close(d->instance);
}
