/* A GPU plug-in that wraps WRAPPED_PLUGIN and goes wrong in the way that $FAULT names. */
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend.h"

backend_api noria_gpu_backend;
static const backend_api *wrapped;

static bool fault_is(const char *name) { return getenv("FAULT") && !strcmp(getenv("FAULT"), name); }

static noria_status faulty_open(const backend_setup *setup, backend **out, noria_error *error) {
    if (fault_is("crash")) raise(SIGKILL);
    if (fault_is("hang")) pause();
    if (fault_is("refusal")) {
        strcpy(error->message, "out of device memory");
        return NORIA_FAILED;
    }
    for (int i = 0; fault_is("wrong type") && i < setup->program->n_weights; i++) {
        noria_weight *weight = (noria_weight *)&setup->program->weights[i];
        if (weight->type == TYPE_Q5_0) weight->type = TYPE_Q4_0;
    }
    for (int i = 0; fault_is("wrong rope") && i < setup->program->n_ops; i++) {
        noria_op *op = (noria_op *)&setup->program->ops[i];
        if (op->kind == NORIA_OP_ATTENTION) op->attention.rope_style = !op->attention.rope_style;
    }
    return wrapped->open(setup, out, error);
}

__attribute__((constructor)) static void wrap(void) {
    wrapped = dlsym(dlopen(WRAPPED_PLUGIN, RTLD_NOW), "noria_gpu_backend");
    noria_gpu_backend = *wrapped;
    noria_gpu_backend.open = faulty_open;
}
