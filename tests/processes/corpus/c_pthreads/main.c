/* Four threads estimate pi in rounds, with thread-local generators, a barrier and a robust mutex. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#define THREADS 4
#define DRAWS 4000000

static __thread uint64_t state;
static pthread_barrier_t barrier;
static pthread_mutex_t mutex;
static long inside;

static double uniform(void) {
    state ^= state << 13, state ^= state >> 7, state ^= state << 17;
    return (state >> 11) * 0x1p-53;
}

static void *work(void *seed) {
    state = 88172645463325252ULL + (uintptr_t)seed * 7919;
    for (int round = 1; round <= 40; round++) {
        long hits = 0;
        for (int i = 0; i < DRAWS; i++) {
            double x = uniform(), y = uniform();
            hits += x * x + y * y < 1;
        }
        pthread_mutex_lock(&mutex);
        inside += hits;
        pthread_mutex_unlock(&mutex);
        if (pthread_barrier_wait(&barrier) == PTHREAD_BARRIER_SERIAL_THREAD) {
            printf("round %d pi %.12f\n", round, 4.0 * inside / round / THREADS / DRAWS);
            fflush(stdout);
        }
        pthread_barrier_wait(&barrier);
    }
    pthread_mutex_lock(&mutex); /* The kernel tells the next thread that this one ended with the lock. */
    pthread_mutex_consistent(&mutex);
    return (void *)state;
}

int main(void) {
    pthread_t threads[THREADS];
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&mutex, &robust);
    pthread_barrier_init(&barrier, NULL, THREADS);
    for (uintptr_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, (void *)i);
    for (int i = 0; i < THREADS; i++) {
        void *last;
        pthread_join(threads[i], &last);
        printf("thread %d ended at %lx\n", i, (unsigned long)last);
    }
    printf("the last lock gave %d\n", pthread_mutex_lock(&mutex));
    return 0;
}
