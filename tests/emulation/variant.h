/* The three emulated devices. Between them they take every path through the kernels. */
#ifndef NORIA_EMULATION_VARIANT_H
#define NORIA_EMULATION_VARIANT_H

#if defined(EMULATE_HOPPER)
#define EMULATED_NAME "Hopper"
#define EMULATED_GENERATION 9
#define EMULATED_WAVE 32
#define EMULATED_SHARED_KIB 227
#elif defined(EMULATE_TURING)
#define EMULATED_NAME "Turing"
#define EMULATED_GENERATION 7
#define EMULATED_WAVE 32
#define EMULATED_SHARED_KIB 64
#elif defined(EMULATE_WAVE64)
#define EMULATED_NAME "wave64"
#define EMULATED_GENERATION 0
#define EMULATED_WAVE 64
#define EMULATED_SHARED_KIB 64
#endif

#endif
