/* How often the look-ahead's guesses come true, by their place from the surest to the least sure.
 * Only guesses that would cost a read count. A wrong one holds up the demands behind it. */
#ifndef NORIA_TRUST_H
#define NORIA_TRUST_H

#include <stdbool.h>
#include <stdint.h>

enum { TRUST_GRADES = 8 };

/* Starts zeroed, which trusts every guess. */
typedef struct {
    float wrong_share[TRUST_GRADES];
} guess_trust;

static inline int32_t trust_grade(int32_t place, int32_t n_guesses) { return place * TRUST_GRADES / n_guesses; }

static inline void trust_learn(guess_trust *trust, int32_t grade, bool came_true) {
    const float rate = 1.0f / 64, floor = 1e-6f; /* keeps clear of denormals */
    trust->wrong_share[grade] += rate * ((came_true ? floor : 1) - trust->wrong_share[grade]);
}

static inline bool trust_allows(const guess_trust *trust, int32_t grade) { return trust->wrong_share[grade] < 0.3f; }

#endif
