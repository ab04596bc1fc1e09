/* Usage: upstream CASE. Does one thing that Rabit or Multiverso allows, and checks the result. */
#include "harness.h"

static void rabit_is_rank_0_of_1(void) {
    CHECK(RabitGetRank() == 0 && RabitGetWorldSize() == 1);
    CHECK(!RabitIsDistributed() && RabitVersionNumber() == 0);
    char name[256];
    unsigned long length;
    RabitGetProcessorName(name, &length, sizeof name);
    CHECK(length > 0 && length == strlen(name));
    RabitTrackerPrint("printed without a tracker");
}

static void queries_without_init(void) {
    rabit_is_rank_0_of_1();
    RabitInit(0, NULL);
    int workers = 1;
    RabitAllreduce(&workers, 1, INT, SUM, NULL, NULL);
    CHECK(workers == RabitGetWorldSize());
    RabitCheckPoint("x", 1, NULL, 0);
    RabitFinalize();
    rabit_is_rank_0_of_1();
}

static void set_to_7(void *cell) { *(int *)cell = 7; }

static void collectives_without_init(void) {
    int cell = 0;
    RabitAllreduce(&cell, 1, INT, SUM, set_to_7, &cell);
    RabitBroadcast(&cell, sizeof cell, 0);
    CHECK(cell == 7);
}

static void second_finalize(void) {
    CHECK(RabitFinalize());
    MV_Init(NULL, NULL);
    RabitInit(0, NULL);
    CHECK(RabitFinalize() && RabitFinalize());
    /* Multiverso's part of the run is untouched. */
    MV_Barrier();
    MV_ShutDown();
    CHECK(RabitFinalize());
}

static void null_argv(void) {
    int argc = 1;
    MV_Init(&argc, NULL);
    MV_ShutDown();
}

static void init_with(char *sync) {
    char *argv[] = {"program", sync, "-ps_role=default"};
    int argc = 3;
    MV_Init(&argc, argv);
}

static void sync_in_capitals(void) {
    TableHandler table;
    init_with("-sync=True");
    MV_NewArrayTable(1, &table);
    for (int round = 1; round <= 20; round++) {
        float cell = 1;
        MV_AddArrayTable(table, &cell, 1);
        MV_GetArrayTable(table, &cell, 1);
        CHECK(cell == round * MV_NumWorkers());
    }
    MV_ShutDown();

    /* In sync mode, rank 0's get would wait for adds that the others never make. */
    init_with("-sync=FALSE");
    MV_NewArrayTable(1, &table);
    if (MV_WorkerId() == 0) {
        float cell = 1;
        MV_AddArrayTable(table, &cell, 1);
        MV_GetArrayTable(table, &cell, 1);
        CHECK(cell == 1);
    }
    MV_Barrier();
    MV_ShutDown();
}

/* The workers take turns, so no blocking add may wait for the rest of its round. */
static void add_then_barrier(void) {
    init_with("-sync=true");
    TableHandler array, matrix;
    MV_NewArrayTable(1, &array);
    MV_NewMatrixTable(1, 1, &matrix);
    int size = MV_NumWorkers(), row = 0;
    float cell = MV_WorkerId() + 1;
    for (int turn = 0; turn < size; turn++) {
        if (turn == MV_WorkerId()) {
            MV_AddArrayTable(array, &cell, 1);
            MV_AddMatrixTableAll(matrix, &cell, 1);
            MV_AddMatrixTableByRows(matrix, &cell, 1, &row, 1);
        }
        MV_Barrier();
    }
    MV_GetArrayTable(array, &cell, 1);
    CHECK(cell == size * (size + 1) / 2);
    MV_GetMatrixTableAll(matrix, &cell, 1);
    CHECK(cell == size * (size + 1));
    MV_ShutDown();
}

static void worker(int argc, char **argv) {
    CHECK(argc == 2);
    if (strcmp(argv[1], "queries-without-init") == 0) queries_without_init();
    else if (strcmp(argv[1], "collectives-without-init") == 0) collectives_without_init();
    else if (strcmp(argv[1], "second-finalize") == 0) second_finalize();
    else if (strcmp(argv[1], "null-argv") == 0) null_argv();
    else if (strcmp(argv[1], "sync-in-capitals") == 0) sync_in_capitals();
    else if (strcmp(argv[1], "add-then-barrier") == 0) add_then_barrier();
    else CHECK(!"a known case");
}
