/* The delta rule's operands, as every back end sees them. */
#ifndef NORIA_DELTA_RULE_H
#define NORIA_DELTA_RULE_H

#include "fixed_state.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { DELTA_MOST_TAPS = 64 };
/* Added to the squared length of a query or key. */
#define DELTA_LENGTH_EPSILON 1e-6f

/* One of an operation's noria_head_columns, in the tile's rows and in the ring. */
typedef struct {
    const float *rows;
    int32_t width;
    noria_head_columns at;
} delta_columns;

typedef struct {
    noria_delta_rule rule;
    delta_columns queries, keys, values, decays, erases, writes, gates;
    const float *query_taps, *key_taps, *value_taps, *rates, *decay_biases, *norm_weight;
    float *output;
} delta_work;

FOR_ANY_DEVICE int32_t head_column(const delta_columns *columns, int32_t key_head, int32_t member) {
    return key_head * columns->at.key_stride + member * columns->at.member_stride;
}

FOR_ANY_DEVICE const float *head_in_row(const delta_columns *columns, int32_t key_head, int32_t member, int32_t row) {
    return columns->rows + (size_t)row * columns->width + head_column(columns, key_head, member);
}

/* A head's values at any position that the run can see. */
FOR_ANY_DEVICE const float *head_at(const delta_columns *columns, const slot_run *run, int32_t key_head, int32_t member,
                                    int32_t position) {
    if (position < run->position)
        return past_row(run, position) + columns->at.first + head_column(columns, key_head, member);
    return head_in_row(columns, key_head, member, run->first_row + position - run->position);
}

FOR_ANY_DEVICE int32_t value_head(const noria_delta_rule *rule, int32_t key_head, int32_t member) {
    return rule->tiled ? member * rule->key_heads + key_head : key_head * rule->members + member;
}

/* ---- For the host ---- */

typedef struct {
    int32_t buffer, column;
} input_column;
/* A column of an operation's inputs side by side. The buffer is NORIA_NONE past their end. */
input_column locate_column(const noria_program *program, const noria_op *op, int32_t column);

/* A back end's addresses: of a buffer's rows in the tile at hand, and of a vector. */
typedef struct {
    float *(*rows)(const void *context, int32_t buffer);
    const float *(*vector)(const void *context, int32_t weight);
    const void *context;
} address_book;
delta_work delta_work_of(const noria_program *program, const noria_op *op, address_book addresses);

#ifdef __cplusplus
}
#endif
#endif
