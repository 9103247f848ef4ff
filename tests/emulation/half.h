#ifndef NORIA_EMULATION_HALF_H
#define NORIA_EMULATION_HALF_H

#if defined(__aarch64__) && !defined(__clang__) && __GNUC__ < 13
using _Float16 = __fp16; /* Older compilers for Arm know the type by this name alone. */
#endif

#endif
