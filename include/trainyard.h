/* The C interfaces of Multiverso and Rabit, served by trainyard. See docs/c-interface.md.
 *
 * No function returns an error: a bad argument or a failed run prints its cause and ends the
 * process with status 1. A pointer may be null where its size is 0. */
#ifndef TRAINYARD_H
#define TRAINYARD_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Runs entry(argument) on `workers` threads, each of which is one worker and calls Init itself.
 * Returns 0 once all have returned. */
int trainyard_launch(int workers, void (*entry)(void *), void *argument);

/* ---- Multiverso. Sizes count floats, and matrices are stored row by row. */

/* Belongs to the worker that made it, until that worker's run ends. */
typedef void *TableHandler;

/* Reads -sync=true|false, -updater_type=default|sgd and trainyard_checkpoint_dir=PATH.
 * Refuses -ps_role=server|none. A null argc or argv stands for no arguments. */
void MV_Init(int *argc, char *argv[]);
void MV_ShutDown(void);
/* Returns once every worker has called it and their earlier adds have arrived. */
void MV_Barrier(void);
int MV_NumWorkers(void);
int MV_WorkerId(void);
int MV_ServerId(void);

/* All workers make the same tables in the same order. A table starts as zeros. */
void MV_NewArrayTable(int size, TableHandler *out);
void MV_GetArrayTable(TableHandler table, float *data, int size);
void MV_AddArrayTable(TableHandler table, float *data, int size);
/* An async add copies `data`, and returns without waiting for the table.
 * With -sync=true every add does, and it is the next get that waits. */
void MV_AddAsyncArrayTable(TableHandler table, float *data, int size);

void MV_NewMatrixTable(int rows, int columns, TableHandler *out);
void MV_GetMatrixTableAll(TableHandler table, float *data, int size);
void MV_AddMatrixTableAll(TableHandler table, float *data, int size);
void MV_AddAsyncMatrixTableAll(TableHandler table, float *data, int size);
/* `size` is row_count * columns. Row ids may repeat, in any order. */
void MV_GetMatrixTableByRows(TableHandler table, float *data, int size, int row_ids[], int row_count);
void MV_AddMatrixTableByRows(TableHandler table, float *data, int size, int row_ids[], int row_count);
void MV_AddAsyncMatrixTableByRows(TableHandler table, float *data, int size, int row_ids[], int row_count);

/* ---- Rabit. Sizes count bytes, except RabitAllreduce's and RabitAllgather's. */

/* Reads trainyard_checkpoint_dir=PATH. It and RabitFinalize always return true.
 * Before it and after RabitFinalize, the queries answer as rank 0 of 1, at version 0. */
bool RabitInit(int argc, char *argv[]);
bool RabitFinalize(void);
int RabitGetRank(void);
int RabitGetWorldSize(void);
/* The rank before this one, and for rank 0 the last. */
int RabitGetRingPrevRank(void);
int RabitIsDistributed(void);
/* Writes one line to standard error. */
void RabitTrackerPrint(const char *message);
/* Writes at most `capacity` bytes, the last of them a NUL that `length` does not count. */
void RabitGetProcessorName(char *name, unsigned long *length, unsigned long capacity);
void RabitBroadcast(void *data, unsigned long size, int root);
/* type: 0 char, 1 unsigned char, 2 int, 3 unsigned, 4 long, 5 unsigned long, 6 float, 7 double,
 *       8 long long, 9 unsigned long long.
 * op:   0 max, 1 min, 2 sum, 3 bitwise or.
 * Unless it is null, prepare(argument) is called first, to fill `data`. */
void RabitAllreduce(void *data, size_t count, int type, int op, void (*prepare)(void *), void *argument);
/* In place: of the `total` elements, each rank holds `own` from `begin`, and gets the others'.
 * `previous` is the `own` of the rank before. `type` is as above. */
void RabitAllgather(void *buffer, size_t total, size_t begin, size_t own, size_t previous, int type);
/* Returns the version, or 0 and writes nothing if there is no checkpoint. The buffers are the
 * library's, until the next load or the end of the run. `local` may be null. */
int RabitLoadCheckPoint(char **global, unsigned long *global_size, char **local, unsigned long *local_size);
/* Saves rank 0's `global` and each worker's own `local`. Each may have up to 4,294,967,295 bytes. */
void RabitCheckPoint(const char *global, unsigned long global_size, const char *local, unsigned long local_size);
int RabitVersionNumber(void);
/* Returns 0, also before Init. */
int RabitLinkTag(void);

#ifdef __cplusplus
}
#endif

#endif
