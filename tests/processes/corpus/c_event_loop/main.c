/* An epoll loop hands work to a thread on each tick of a timerfd, and hears back through an eventfd. */
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>
#define TICKS 50

static int requests, replies;
static uint64_t results[TICKS];

static void *work(void *unused) {
    uint64_t x = 1, token;
    for (int i = 0; i < TICKS; i++) {
        if (eventfd_read(requests, &token) || token != 1) _exit(2);
        for (int k = 0; k < 5000000; k++) x = x * 6364136223846793005ULL + (x >> 33) + 1;
        results[i] = x;
        eventfd_write(replies, 1);
    }
    return unused;
}

int main(void) {
    int poller = epoll_create1(0), timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK), shown = 0;
    requests = eventfd(0, EFD_SEMAPHORE);
    replies = eventfd(0, EFD_NONBLOCK);
    timerfd_settime(timer, 0, &(struct itimerspec){{0, 40000000}, {0, 40000000}}, NULL);
    struct epoll_event once = {EPOLLIN | EPOLLONESHOT, {.u64 = 0x1111222233334444}}, event;
    epoll_ctl(poller, EPOLL_CTL_ADD, timer, &once);
    epoll_ctl(poller, EPOLL_CTL_ADD, replies, &(struct epoll_event){EPOLLIN | EPOLLET, {.u64 = 7}});
    pthread_t thread;
    pthread_create(&thread, NULL, work, NULL);
    while (shown < TICKS) {
        uint64_t count;
        if (epoll_wait(poller, &event, 1, -1) < 0) {
            if (errno == EINTR) continue;
            return perror("epoll_wait"), 1;
        }
        if (event.data.u64 == once.data.u64) {
            if (read(timer, &count, sizeof count) > 0) eventfd_write(requests, count);
            epoll_ctl(poller, EPOLL_CTL_MOD, timer, &once);
        } else if (!eventfd_read(replies, &count)) {
            for (; count--; shown++) printf("tick %d gave %lx\n", shown, results[shown]);
            fflush(stdout);
        }
    }
    return pthread_join(thread, NULL);
}
