/* A parent holds three kinds of file lock. It shares a file offset with its children, who probe the locks. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

static int lock(int fd, int command, int start) {
    return fcntl(fd, command, &(struct flock){.l_type = F_WRLCK, .l_start = start, .l_len = 10});
}

static int fresh(const char *name) { return open(name, O_RDWR | O_CREAT, 0644); }

int main(void) {
    int table = fresh("table.txt"), journal = open("journal.txt", O_WRONLY | O_CREAT | O_APPEND, 0644);
    if (flock(fresh("whole.lock"), LOCK_EX) || lock(fresh("range.lock"), F_SETLK, 100) ||
        lock(fresh("description.lock"), F_OFD_SETLK, 0))
        return 1;
    for (int step = 0; step < 40; step++) {
        dprintf(table, "parent %d\n", step);
        if (!fork()) {
            usleep(25000);
            dprintf(table, "child %d\n", step);
            dprintf(journal, "offset %ld\n", lseek(table, 0, SEEK_CUR));
            dprintf(1, "step %d flock %d held range %d free range %d description %d\n", step,
                    flock(fresh("whole.lock"), LOCK_EX | LOCK_NB), lock(fresh("range.lock"), F_SETLK, 105),
                    lock(fresh("range.lock"), F_SETLK, 110), lock(fresh("description.lock"), F_OFD_SETLK, 5));
            _exit(0);
        }
        wait(NULL);
        usleep(25000);
    }
    return 0;
}
