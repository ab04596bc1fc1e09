/* Usage: own_mpi CASE. A program that initialises MPI itself, and uses it beside Multiverso. */
#include <mpi.h>

#include "harness.h"

#define IS_CASE(name) (strcmp(argv[1], name) == 0)

static void worker(int argc, char **argv) {
    CHECK(argc == 2);
    int level, rank, size, processes = 1;
    MPI_Init_thread(NULL, NULL, IS_CASE("one-thread") ? MPI_THREAD_SINGLE : MPI_THREAD_SERIALIZED, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    MV_Init(&argc, argv);
    CHECK(MV_WorkerId() == rank && MV_NumWorkers() == size);
    TableHandler table;
    float cell = 1;
    MV_NewArrayTable(1, &table);
    MV_AddArrayTable(table, &cell, 1);
    MV_Barrier();
    MV_GetArrayTable(table, &cell, 1);
    if (IS_CASE("finalizes-too-soon") && rank == 1) MPI_Finalize();
    MV_ShutDown();

    if (IS_CASE("fails-while-others-wait") && rank == 1) exit(3);
    MPI_Allreduce(MPI_IN_PLACE, &processes, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(cell == size && processes == size);
    if (rank == 0) puts("both sums are right");
    if (IS_CASE("finalizes")) MPI_Finalize();
}
