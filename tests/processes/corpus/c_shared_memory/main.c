/* Two processes take turns on a named segment, an anonymous one, a memfd and a mapped file. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#define CELLS 100000

static unsigned *map(int fd) {
    if (fd < 0 || ftruncate(fd, CELLS * sizeof(unsigned))) _exit(1);
    return mmap(NULL, CELLS * sizeof(unsigned), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

int main(void) {
    char name[40];
    sprintf(name, "/lattice-%d", getpid());
    unsigned *a = map(shm_open(name, O_RDWR | O_CREAT | O_TRUNC, 0600)), *b = map(memfd_create("lattice", 0));
    unsigned *c = map(open("lattice.bin", O_RDWR | O_CREAT, 0644));
    sem_t *turn = mmap(NULL, 2 * sizeof(sem_t), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    sem_init(&turn[0], 1, 1), sem_init(&turn[1], 1, 0);
    int me = fork() == 0;
    for (int step = 0; step < 30; step++) {
        while (sem_wait(&turn[me])) {}
        for (int sweep = 0; sweep < 40; sweep++)
            for (int i = 1; i < CELLS; i++) {
                a[i] += c[i - 1] * 31 + i + me;
                b[i] ^= a[i] >> 3;
                c[i] += b[i] + a[i - 1];
            }
        printf("process %d step %d cell %u\n", me, step, c[CELLS - 1]);
        fflush(stdout);
        usleep(15000);
        sem_post(&turn[!me]);
    }
    if (me) return 0;
    wait(NULL);
    printf("by name %u\n", map(shm_open(name, O_RDWR, 0))[777]);
    return shm_unlink(name);
}
