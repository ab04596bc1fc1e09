/* Usage: forks early|late exits|finalizes|communicates
 * Rank 0 forks before the workers have met, or after. The child must end, and leave the run whole. */
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

static void count_the_workers(void) {
    int workers = 1;
    RabitAllreduce(&workers, 1, INT, SUM, NULL, NULL);
    CHECK(workers == RabitGetWorldSize());
}

static void worker(int argc, char **argv) {
    CHECK(argc == 3);
    RabitInit(0, NULL);
    if (strcmp(argv[1], "late") == 0) count_the_workers();
    int size = RabitGetWorldSize(), communicates = strcmp(argv[2], "communicates") == 0;
    if (RabitGetRank() == 0) {
        pid_t child = fork();
        if (child == 0) {
            /* The signal turns a hang into a failure. */
            alarm(60);
            CHECK(RabitGetRank() == 0 && RabitGetWorldSize() == size);
            if (communicates) count_the_workers();
            if (strcmp(argv[2], "finalizes") == 0) RabitFinalize();
            exit(0);
        }
        int status;
        CHECK(waitpid(child, &status, 0) == child);
        CHECK(WIFEXITED(status) && WEXITSTATUS(status) == (communicates ? 1 : 0));
    }
    count_the_workers();
    RabitFinalize();
}
