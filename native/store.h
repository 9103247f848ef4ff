/* The executor's side of the weight store. Back ends see weights.h alone. */
#ifndef NORIA_STORE_H
#define NORIA_STORE_H

#include "schedule.h"
#include "weight_file.h"

/* Opens the files, checks that each weight lies inside its own, and sets the load's progress total.
 * The arguments outlive the store, which needs closing even if this fails. */
noria_status store_open(const noria_program *program, const noria_settings *settings, const schedule *plan,
                        notice_board *notices, weight_store **out, noria_error *error);
void store_close(weight_store *store);
weight_file *store_file(weight_store *store, int32_t file);

/* Each fails if a file has changed: any file, or one that steps still read from. */
noria_status store_finish_load(weight_store *store, noria_error *error);
noria_status store_check_step(const weight_store *store, noria_error *error);

#endif
