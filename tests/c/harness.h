/* What the C test programs share: a check, and a main that runs one worker or launches several. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "trainyard.h"

/* Status 2 tells a failed check from the library's own exit. */
#define CHECK(condition)                                                      \
    do {                                                                      \
        if (!(condition)) {                                                   \
            fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition); \
            exit(2);                                                          \
        }                                                                     \
    } while (0)

enum { MAX, MIN, SUM, BIT_OR };
enum { INT = 2, FLOAT = 6 };

static void worker(int argc, char **argv);

struct command_line {
    int argc;
    char **argv;
};

static void enter(void *argument) {
    struct command_line *line = argument;
    worker(line->argc, line->argv);
}

/* With LAUNCH=N in the environment, the program is N workers. */
int main(int argc, char **argv) {
    struct command_line line = {argc, argv};
    const char *workers = getenv("LAUNCH");
    if (workers) return trainyard_launch(atoi(workers), enter, &line);
    enter(&line);
    return 0;
}
