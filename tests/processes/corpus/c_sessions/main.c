/* A driver starts a worker in a session of its own and reaps a second child late. Ids and limits must last. */
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static void report(const char *who, int in, int out) {
    pid_t pid = getpid(), parent = getppid(), group = getpgrp(), session = getsid(0);
    uid_t user = getuid();
    for (int step = 0; step < 40; step++) {
        char token, name[16];
        if (read(in, &token, 1) != 1) _exit(3);
        struct rlimit files;
        getrlimit(RLIMIT_NOFILE, &files);
        prctl(PR_GET_NAME, name);
        mode_t mask = umask(0);
        umask(mask);
        printf("%s %d same ids %d%d%d%d%d files %ld/%ld umask %o name %s sees marker %d\n", who, step,
               pid == getpid(), parent == getppid(), group == getpgrp(), session == getsid(0), user == getuid(),
               files.rlim_cur, files.rlim_max, mask, name, !access("marker", F_OK));
        fflush(stdout);
        usleep(25000);
        if (write(out, &token, 1) != 1) _exit(4);
    }
}

int main(void) {
    int down[2], up[2], status;
    if (pipe(down) || pipe(up) || write(up[1], "x", 1) != 1) return 1;
    umask(022);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){200, 300});
    prctl(PR_SET_NAME, "driver");
    mkdir("work", 0755);
    fclose(fopen("work/marker", "w"));
    pid_t zombie = fork();
    if (!zombie) _exit(17);
    pid_t worker = fork();
    if (!worker) {
        setsid();
        umask(077);
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){50, 60});
        prctl(PR_SET_NAME, "worker");
        if (chdir("work")) _exit(5);
        report("worker", down[0], up[1]);
        _exit(getsid(0) == getpid() ? 9 : 1);
    }
    report("driver", up[0], down[1]);
    waitpid(worker, &status, 0);
    printf("worker ended with %d\n", WEXITSTATUS(status));
    waitpid(zombie, &status, 0);
    printf("first child ended with %d\n", WEXITSTATUS(status));
    return 0;
}
