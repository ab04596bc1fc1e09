/* Usage: resume FIRST LAST trainyard_checkpoint_dir=PATH
 * Expects to start at version FIRST, and trains up to LAST. A LAST of 3 ends in a killed process. */
#include <signal.h>

#include "harness.h"

static void worker(int argc, char **argv) {
    /* Only the second Init is told of the directory. */
    MV_Init(NULL, NULL);
    RabitInit(argc, argv);
    int rank = RabitGetRank(), size = RabitGetWorldSize(), last = atoi(argv[2]);
    TableHandler table;
    MV_NewArrayTable(2, &table);

    int total = 0, own = 0;
    char *global, *local;
    unsigned long global_size, local_size;
    int version = RabitLoadCheckPoint(&global, &global_size, &local, &local_size);
    CHECK(version == atoi(argv[1]) && version == RabitVersionNumber());
    if (version > 0) {
        CHECK(global_size == sizeof total && local_size == sizeof own);
        memcpy(&total, global, sizeof total);
        memcpy(&own, local, sizeof own);
    }
    float cells[2] = {1, 2};
    for (int round = version + 1; round <= last; round++) {
        int part = round;
        RabitAllreduce(&part, 1, INT, SUM, NULL, NULL);
        total += part;
        own += rank + 1;
        MV_AddAsyncArrayTable(table, cells, 2);
        RabitCheckPoint((char *)&total, sizeof total, (char *)&own, sizeof own);
    }
    MV_GetArrayTable(table, cells, 2);
    CHECK(cells[0] == last * size && cells[1] == 2 * last * size);
    CHECK(total == size * last * (last + 1) / 2 && own == last * (rank + 1));
    MV_Barrier();
    if (last == 3 && rank == size - 1) raise(SIGKILL);
    RabitFinalize();
    MV_ShutDown();
}
