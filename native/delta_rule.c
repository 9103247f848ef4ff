#include "delta_rule.h"

#include "program.h"

input_column locate_column(const noria_program *program, const noria_op *op, int32_t column) {
    int32_t inputs[MAX_OP_READS];
    for (int i = 0, count = op_reads(op, inputs); i < count; column -= program->buffers[inputs[i++]].width)
        if (column < program->buffers[inputs[i]].width) return (input_column){inputs[i], column};
    return (input_column){NORIA_NONE, 0};
}

delta_work delta_work_of(const noria_program *program, const noria_op *op, address_book book) {
    const noria_delta_rule *d = &op->delta_rule;
    delta_work work = {.rule = *d,
                       .queries.at = d->queries,
                       .keys.at = d->keys,
                       .values.at = d->values,
                       .decays.at = d->decays,
                       .erases.at = d->erases,
                       .writes.at = d->writes,
                       .gates.at = d->gates,
                       .query_taps = book.vector(book.context, d->query_taps),
                       .key_taps = book.vector(book.context, d->key_taps),
                       .value_taps = book.vector(book.context, d->value_taps),
                       .rates = book.vector(book.context, d->rates),
                       .decay_biases = book.vector(book.context, d->decay_biases),
                       .norm_weight = book.vector(book.context, d->norm.weight),
                       .output = book.rows(book.context, op->output)};
    delta_columns *all[] = {&work.queries, &work.keys,   &work.values, &work.decays,
                            &work.erases,  &work.writes, &work.gates};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) {
        input_column start = locate_column(program, op, all[i]->at.first);
        all[i]->rows = book.rows(book.context, start.buffer) + start.column;
        all[i]->width = program->buffers[start.buffer].width;
    }
    return work;
}
