/* A team of threads that shares out numbered tasks. The caller is its first member. */
#ifndef NORIA_TEAM_H
#define NORIA_TEAM_H

typedef struct team team;
typedef void team_task(void *context, int task, int member);

/* NULL if the threads cannot be started. */
team *team_open(int members);
void team_close(team *t);

/* Runs tasks [0, count) and returns when they are done. Each member starts on a contiguous share
 * and then helps the others, so nothing waits for a thread that the system has not scheduled. */
void team_run(team *t, team_task *run, void *context, int count);

#endif
