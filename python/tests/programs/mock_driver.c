/* Stands for NVIDIA's driver and NVML. It notes each call in the file $DRIVER_LOG, and fails it. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NO_DEVICE = 100, NVML_NOT_LOADED = 9 };

static int note(const char *call, int answer) {
    FILE *log = fopen(getenv("DRIVER_LOG"), "a");
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    fprintf(log, "%s, with %s\n", call, visible && !*visible ? "no GPU visible" : "GPUs visible");
    fclose(log);
    return answer;
}

static int any_other(void) { return note("another call", NO_DEVICE); }

int cuInit(unsigned flags) { return note("cuInit", NO_DEVICE); }
int nvmlInit(void) { return note("nvmlInit", NVML_NOT_LOADED); }
int nvmlInit_v2(void) { return nvmlInit(); }

int cuDriverGetVersion(int *version) {
    *version = 99000;
    return note("cuDriverGetVersion", 0);
}

/* CUDA's runtime finds all the driver's functions through this one. */
int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    *found = any_other;
    if (!strcmp(name, "cuInit")) *found = cuInit;
    if (!strcmp(name, "cuDriverGetVersion")) *found = cuDriverGetVersion;
    if (!strcmp(name, "cuGetProcAddress")) *found = cuGetProcAddress_v2;
    if (status) *status = 0;
    return 0;
}
