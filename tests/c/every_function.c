/* Usage: every_function WORKERS. Calls every function, and checks results against formulas. */
#include <unistd.h>

#include "harness.h"

static void workers_know_their_place(int rank, int size) {
    CHECK(MV_NumWorkers() == size && RabitGetWorldSize() == size);
    CHECK(MV_WorkerId() == rank && MV_ServerId() == rank);
    CHECK(RabitIsDistributed() == (size > 1));
    int ranks = 1 << rank;
    RabitAllreduce(&ranks, 1, INT, SUM, NULL, NULL);
    CHECK(ranks == (1 << size) - 1);

    char host[256], name[256], cut[2];
    unsigned long length;
    CHECK(gethostname(host, sizeof host) == 0);
    RabitGetProcessorName(name, &length, sizeof name);
    CHECK(strcmp(name, host) == 0 && length == strlen(host));
    RabitGetProcessorName(cut, &length, sizeof cut);
    CHECK(length == 1 && cut[0] == host[0] && cut[1] == 0);
}

static void an_array_sums_all_adds(int rank, int size) {
    TableHandler table;
    float data[7];
    MV_NewArrayTable(7, &table);
    for (int i = 0; i < 7; i++) data[i] = i * (rank + 1);
    MV_AddArrayTable(table, data, 7);
    MV_AddAsyncArrayTable(table, data, 7);
    memset(data, 0, sizeof data);
    MV_Barrier();
    MV_GetArrayTable(table, data, 7);
    for (int i = 0; i < 7; i++) CHECK(data[i] == i * size * (size + 1));
}

static void a_matrix_takes_rows_in_any_order(int size) {
    TableHandler table;
    float all[10], some[6] = {100, 200, 300, 400, 500, 600};
    int rows[3] = {4, 1, 4};
    MV_NewMatrixTable(5, 2, &table);
    for (int i = 0; i < 10; i++) all[i] = i;
    MV_AddMatrixTableAll(table, all, 10);
    MV_AddAsyncMatrixTableAll(table, all, 10);
    MV_AddMatrixTableByRows(table, some, 6, rows, 3);
    MV_AddAsyncMatrixTableByRows(table, some, 2, rows + 1, 1);
    MV_AddMatrixTableByRows(table, NULL, 0, NULL, 0);
    MV_Barrier();
    const float each[10] = {0, 2, 404, 606, 8, 10, 12, 14, 616, 818};
    MV_GetMatrixTableAll(table, all, 10);
    for (int i = 0; i < 10; i++) CHECK(all[i] == each[i] * size);
    MV_GetMatrixTableByRows(table, some, 6, rows, 3);
    for (int i = 0; i < 6; i++) CHECK(some[i] == each[rows[i / 2] * 2 + i % 2] * size);
}

/* Rank 0 has negative values, so that a type of the wrong sign gives another max and min.
 * The third element shows a type of the wrong width. */
#define VALUE(T, rank, i) ((T)((rank) * 5 - 3 - (i)))
#define CHECK_TYPE(T, code, last_op)                                             \
    for (int op = MAX; op <= (last_op); op++) {                                  \
        T data[3] = {VALUE(T, rank, 0), VALUE(T, rank, 1), 77};                  \
        RabitAllreduce(data, 2, code, op, NULL, NULL);                           \
        CHECK(data[2] == 77);                                                    \
        for (int i = 0; i < 2; i++) {                                            \
            T a = VALUE(T, 0, i);                                                \
            for (int other = 1; other < size; other++) {                         \
                T b = VALUE(T, other, i);                                        \
                if (op == SUM) a += b;                                           \
                else if (op == BIT_OR) a = (T)((long long)a | (long long)b);     \
                else if (op == MAX ? b > a : b < a) a = b;                       \
            }                                                                    \
            CHECK(data[i] == a);                                                 \
        }                                                                        \
    }

static void every_type_reduces_with_every_op(int rank, int size) {
    CHECK_TYPE(char, 0, BIT_OR)
    CHECK_TYPE(unsigned char, 1, BIT_OR)
    CHECK_TYPE(int, 2, BIT_OR)
    CHECK_TYPE(unsigned, 3, BIT_OR)
    CHECK_TYPE(long, 4, BIT_OR)
    CHECK_TYPE(unsigned long, 5, BIT_OR)
    CHECK_TYPE(float, 6, SUM)
    CHECK_TYPE(double, 7, SUM)
    CHECK_TYPE(long long, 8, BIT_OR)
    CHECK_TYPE(unsigned long long, 9, BIT_OR)
    RabitAllreduce(NULL, 0, INT, SUM, NULL, NULL);
}

static void fill_with_rank(void *cell) { *(int *)cell = RabitGetRank() + 1; }

static void prepare_fills_the_buffer(int size) {
    int cell = -1;
    RabitAllreduce(&cell, 1, INT, SUM, fill_with_rank, &cell);
    CHECK(cell == size * (size + 1) / 2);
}

/* Rank r holds r elements, so rank 0 has none. */
static void uneven_slices_are_gathered_in_place(int rank, int size) {
    int previous = RabitGetRingPrevRank(), total = size * (size - 1) / 2, begin = rank * (rank - 1) / 2;
    CHECK((previous + 1) % size == rank);
    double cells[32];
    for (int i = 0; i < 32; i++) cells[i] = i >= begin && i < begin + rank ? i + 0.5 : -1;
    RabitAllgather(cells, (size_t)total, (size_t)begin, (size_t)rank, (size_t)previous, 7);
    for (int i = 0; i < 32; i++) CHECK(cells[i] == (i < total ? i + 0.5 : -1));
}

static void any_rank_broadcasts(int rank, int size) {
    for (int root = 0; root < size; root++) {
        int data[2] = {rank, -rank};
        RabitBroadcast(data, sizeof data, root);
        CHECK(data[0] == root && data[1] == -root);
    }
}

static void a_checkpoint_keeps_rank_0s_global_and_each_local(int rank) {
    char *global = NULL, *local = NULL, own[3] = {'a' + rank, 0, (char)0xff};
    unsigned long global_size = 99, local_size = 99;
    CHECK(RabitLoadCheckPoint(&global, &global_size, &local, &local_size) == 0);
    CHECK(!global && global_size == 99 && RabitVersionNumber() == 0);
    RabitCheckPoint(own, 3, own, 2);
    CHECK(RabitLoadCheckPoint(&global, &global_size, &local, &local_size) == 1);
    CHECK(global_size == 3 && memcmp(global, "a\0\xff", 3) == 0);
    CHECK(local_size == 2 && memcmp(local, own, 2) == 0);
    RabitCheckPoint("next", 4, NULL, 0);
    CHECK(RabitLoadCheckPoint(&global, &global_size, NULL, NULL) == 2);
    CHECK(strcmp(global, "next") == 0 && RabitVersionNumber() == 2);
}

static void synchronous_sgd_subtracts_whole_rounds(int size) {
    char *argv[] = {"program", "-sync=true", "-updater_type=sgd", "-other=1"};
    int argc = 4;
    MV_Init(&argc, argv);
    TableHandler table;
    MV_NewArrayTable(1, &table);
    for (int round = 1; round <= 20; round++) {
        float cell = 0.5f;
        MV_AddAsyncArrayTable(table, &cell, 1);
        MV_GetArrayTable(table, &cell, 1);
        CHECK(cell == -0.5f * round * size);
    }
    MV_ShutDown();
}

static void worker(int argc, char **argv) {
    CHECK(argc == 2 && RabitLinkTag() == 0);
    MV_Init(NULL, NULL);
    CHECK(RabitInit(argc, argv));
    int rank = RabitGetRank(), size = atoi(argv[1]);
    workers_know_their_place(rank, size);
    an_array_sums_all_adds(rank, size);
    a_matrix_takes_rows_in_any_order(size);
    /* The run goes on until both interfaces have let go of it. */
    MV_ShutDown();
    every_type_reduces_with_every_op(rank, size);
    prepare_fills_the_buffer(size);
    any_rank_broadcasts(rank, size);
    uneven_slices_are_gathered_in_place(rank, size);
    a_checkpoint_keeps_rank_0s_global_and_each_local(rank);
    CHECK(RabitFinalize());

    synchronous_sgd_subtracts_whole_rounds(size);

    /* A third run, which the worker leaves without a word. */
    RabitInit(0, NULL);
    MV_Barrier();
    if (rank == 0) RabitTrackerPrint("every function works");
}
