/* Calls library functions for the first time after a move, so that the dynamic linker binds them then. */
#include <math.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

int main(int count, char **arguments) {
    struct timespec before, after;
    clock_gettime(CLOCK_MONOTONIC, &before);
    FILE *request = fopen("/tmp/asking", "w");
    fputs("move", request);
    fclose(request);
    rename("/tmp/asking", "/tmp/asked");
    while (access("/tmp/answer", F_OK))
        usleep(5000);
    clock_gettime(CLOCK_MONOTONIC, &after);
    printf("%.3f %.3f %d\n", cbrt(27 * count), hypot(3 * count, 4), (unsigned long)(after.tv_sec - before.tv_sec) < 120);
    return 0;
}
