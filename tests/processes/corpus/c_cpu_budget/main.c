/* A search spends a budget of processor time, and checks that its processor clocks never run backward. */
#include <stdio.h>
#include <time.h>

static double seconds(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

int main(void) {
    double process = 0, thread = 0;
    volatile unsigned long x = 1;
    for (int round = 1; round <= 30; round++) {
        int backward = 0;
        while (process < 0.05 * round) {
            for (int i = 0; i < 100000; i++) x = x * 2862933555777941757UL + 3037000493UL;
            double p = seconds(CLOCK_PROCESS_CPUTIME_ID), t = seconds(CLOCK_THREAD_CPUTIME_ID);
            backward |= p < process || t < thread;
            process = p, thread = t;
        }
        printf("round %d backward %d\n", round, backward);
        fflush(stdout);
    }
    return 0;
}
