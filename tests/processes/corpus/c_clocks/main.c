/* A sampler reads the clocks in a tight loop, sleeps until a deadline, and checks that none runs backward. */
#include <stdio.h>
#include <time.h>

static const clockid_t clocks[] = {CLOCK_MONOTONIC, CLOCK_MONOTONIC_RAW, CLOCK_BOOTTIME};

static long long now(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

int main(void) {
    long long last[3] = {0};
    for (int round = 0; round < 40; round++) {
        int backward = 0;
        long long deadline = now(CLOCK_MONOTONIC) + 50000000, budget = now(CLOCK_MONOTONIC) + 20000000;
        while (now(CLOCK_MONOTONIC) < budget)
            for (int i = 0; i < 3; i++) {
                long long t = now(clocks[i]);
                backward |= (t < last[i]) << i;
                last[i] = t;
            }
        struct timespec until = {deadline / 1000000000, deadline % 1000000000};
        int error = clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
        printf("round %d backward %d error %d early %d\n", round, backward, error, now(CLOCK_MONOTONIC) < deadline);
        fflush(stdout);
    }
    return 0;
}
