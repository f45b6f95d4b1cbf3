/* A sampler is driven by three kinds of timer. Blocked signals stay queued until its last lines. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static volatile sig_atomic_t alarms, profiles, off_stack;
static char *stack;

static void count(int number) {
    char here;
    if (&here < stack || &here > stack + 100000) off_stack = 1;
    if (number == SIGALRM) alarms++;
    else profiles++;
}

int main(void) {
    sigaltstack(&(stack_t){.ss_sp = stack = malloc(100000), .ss_size = 100000}, NULL);
    struct sigaction action = {.sa_handler = count, .sa_flags = SA_ONSTACK | SA_RESTART};
    sigaction(SIGALRM, &action, NULL);
    sigaction(SIGPROF, &action, NULL);
    signal(SIGHUP, SIG_IGN);
    sigset_t ticks, queued;
    sigemptyset(&ticks), sigaddset(&ticks, SIGRTMIN);
    sigemptyset(&queued), sigaddset(&queued, SIGRTMIN + 1);
    sigprocmask(SIG_BLOCK, &ticks, NULL);
    sigprocmask(SIG_BLOCK, &queued, NULL);
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGRTMIN, .sigev_value = {42}};
    timer_create(CLOCK_MONOTONIC, &event, &timer);
    timer_settime(timer, 0, &(struct itimerspec){{0, 50000000}, {0, 50000000}}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 7000}, {0, 7000}}, NULL);
    setitimer(ITIMER_PROF, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL);
    siginfo_t info;
    for (int step = 0; step < 40; step++) {
        int alarms_before = alarms, profiles_before = profiles;
        while (alarms == alarms_before || profiles == profiles_before) {}
        while (sigwaitinfo(&ticks, &info) < 0) {}
        sigqueue(getpid(), SIGRTMIN + 1, (union sigval){step * step});
        raise(SIGHUP);
        printf("step %d timer value %d off stack %d\n", step, info.si_value.sival_int, off_stack);
        fflush(stdout);
    }
    for (int step = 0; step < 40; step++) {
        while (sigwaitinfo(&queued, &info) < 0) {}
        printf("queued %d from myself %d\n", info.si_value.sival_int, info.si_pid == getpid());
    }
    return timer_delete(timer);
}
