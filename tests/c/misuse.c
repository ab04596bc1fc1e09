/* Usage: misuse CASE [INIT_ARGUMENT...]. Makes one mistake, which must end the process with status 1. */
#include <sys/mman.h>

#include "harness.h"

#define CASE(name, mistake) \
    if (strcmp(argv[1], name) == 0) { mistake; }

/* They take no memory until they are read. */
static char *zeros(size_t size) {
    char *start = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

static void worker(int argc, char **argv) {
    float data[6] = {0};
    char *text;
    unsigned long size;
    int beyond[1] = {3}, negative[1] = {-1};
    TableHandler array, matrix;

    CASE("before-init", MV_Barrier())
    CASE("load-before-init", RabitLoadCheckPoint(&text, &size, NULL, NULL))
    CASE("sum-before-init", RabitAllreduce(data, 1, FLOAT, SUM, NULL, NULL))
    CASE("unpaired-shutdown", RabitInit(0, NULL); MV_ShutDown())
    CASE("null-argv", RabitInit(1, NULL))
    CASE("no-workers", trainyard_launch(0, enter, NULL))
    CASE("null-entry", trainyard_launch(2, NULL, NULL))
    CASE("never-init", static _Atomic int arrived; if (arrived++ == 0) return)
    MV_Init(&argc, argv);
    int rank = MV_WorkerId();
    MV_NewArrayTable(6, &array);
    MV_NewMatrixTable(3, 2, &matrix);

    CASE("after-shutdown", MV_ShutDown(); MV_NumWorkers())
    CASE("stale-table", MV_ShutDown(); MV_Init(NULL, NULL); MV_GetArrayTable(array, data, 6))
    CASE("late-directory", char *late[] = {"trainyard_checkpoint_dir=late"}; RabitInit(1, late))
    CASE("null-out", MV_NewArrayTable(1, NULL))
    CASE("negative-size", MV_NewMatrixTable(2, -1, &matrix))
    CASE("huge-table", MV_NewMatrixTable(0x7fffffff, 0x7fffffff, &matrix))
    CASE("null-table", MV_GetArrayTable(NULL, data, 6))
    CASE("wrong-kind", MV_GetArrayTable(matrix, data, 6))
    CASE("null-data", MV_AddArrayTable(array, NULL, 6))
    CASE("wrong-size", MV_GetMatrixTableAll(matrix, data, 5))
    CASE("null-rows", MV_GetMatrixTableByRows(matrix, data, 2, NULL, 1))
    CASE("row-beyond", MV_AddAsyncMatrixTableByRows(matrix, data, 2, beyond, 1))
    CASE("negative-row", MV_GetMatrixTableByRows(matrix, data, 2, negative, 1))
    CASE("bad-type", RabitAllreduce(data, 1, 10, SUM, NULL, NULL))
    CASE("bad-op", RabitAllreduce(data, 1, FLOAT, 4, NULL, NULL))
    CASE("or-of-floats", RabitAllreduce(data, 1, FLOAT, BIT_OR, NULL, NULL))
    CASE("huge-count", RabitAllreduce(data, (size_t)-1, FLOAT, SUM, NULL, NULL))
    CASE("slice-beyond", RabitAllgather(data, 2, 1, (size_t)-1, 0, FLOAT))
    CASE("bad-root", RabitBroadcast(data, 4, 7))
    CASE("null-message", RabitTrackerPrint(NULL))
    CASE("no-capacity", RabitGetProcessorName((char *)data, &size, 0))
    CASE("null-global", RabitCheckPoint(NULL, 4, NULL, 0))
    CASE("huge-global", RabitCheckPoint(zeros(4294967301), 4294967301, NULL, 0))
    CASE("huge-local", RabitCheckPoint(NULL, 0, zeros(4294967296), 4294967296))
    CASE("null-global-size", RabitLoadCheckPoint(&text, NULL, NULL, NULL))

    /* These need several workers. */
    CASE("different-totals", RabitAllgather(data, rank == 0 ? 3 : 4, (size_t)rank, 1, 1, FLOAT))
    CASE("wrong-previous", RabitAllgather(data, 3, (size_t)rank, 1, 2, FLOAT))
    CASE("overlapping-slices", RabitAllgather(data, 3, 0, 1, 1, FLOAT))
    CASE("different-ops", RabitAllreduce(data, 1, FLOAT, rank == 0 ? MAX : SUM, NULL, NULL))
    CASE("different-sizes", RabitBroadcast(data, rank == 0 ? 8 : 4, 0))
    CASE("early-shutdown", if (rank > 0) MV_Barrier())
    CASE("early-return", if (rank == 0) return; MV_Barrier())
    CASE("one-bad-argument", if (rank == 1) MV_GetArrayTable(array, data, 1); MV_Barrier())
    MV_ShutDown();
}
