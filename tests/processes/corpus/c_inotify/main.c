/* A collector watches a spool folder, and reads each result that a producer renames into it. */
#include <stdio.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void) {
    char path[300], events[4096] __attribute__((aligned(8)));
    mkdir("spool", 0755);
    int watcher = inotify_init1(IN_CLOEXEC);
    inotify_rm_watch(watcher, inotify_add_watch(watcher, ".", IN_DELETE_SELF));
    int watch = inotify_add_watch(watcher, "spool", IN_MOVED_TO);
    if (!fork()) {
        for (long i = 0; i < 80; i++) {
            FILE *out = fopen("partial", "w");
            fprintf(out, "%ld\n", i * i * i % 1009);
            fclose(out);
            usleep(25000);
            sprintf(path, "spool/result-%02ld", i);
            rename("partial", path);
        }
        return 0;
    }
    for (int seen = 0; seen < 80; usleep(60000)) { /* The pause lets events queue up. */
        ssize_t size = read(watcher, events, sizeof events);
        if (size < 0) return perror("read"), 1;
        struct inotify_event *event;
        for (char *at = events; at < events + size; at += sizeof *event + event->len) {
            event = (struct inotify_event *)at;
            if (!(event->mask & IN_MOVED_TO)) continue;
            long value;
            sprintf(path, "spool/%s", event->name);
            FILE *in = fopen(path, "r");
            if (fscanf(in, "%ld", &value) != 1) return 1;
            fclose(in);
            printf("%s holds %ld, from our watch %d\n", event->name, value, event->wd == watch);
            fflush(stdout);
            seen++;
        }
    }
    return wait(NULL) < 0;
}
