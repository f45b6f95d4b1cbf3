/* A producer fills a loopback TCP connection and a datagram pair faster than its consumer empties them. */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void) {
    static unsigned block[16384];
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), pair[2], on = 1;
    if (bind(listener, (void *)&address, size) || listen(listener, 4)) return 1;
    getsockname(listener, (void *)&address, &size);
    socketpair(AF_UNIX, SOCK_DGRAM, 0, pair);
    if (!fork()) {
        int out = socket(AF_INET, SOCK_STREAM, 0);
        if (connect(out, (void *)&address, size)) return 1;
        FILE *stream = fdopen(out, "w");
        unsigned x = 1, reply;
        for (int step = 0; step < 60; step++) {
            for (int i = 0; i < 16384; i++) block[i] = x = x * 1664525 + 1013904223;
            fwrite(block, sizeof block, 1, stream);
            fflush(stream);
            send(pair[0], block, 1 + step, 0);
        }
        shutdown(out, SHUT_WR);
        if (recv(out, &reply, sizeof reply, MSG_WAITALL) != sizeof reply) return 1;
        printf("the consumer replied %u\n", reply);
        return 0;
    }
    int in = accept(listener, NULL, NULL), status;
    setsockopt(in, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    FILE *stream = fdopen(in, "r");
    unsigned sum = 0;
    while (fread(block, sizeof block, 1, stream)) {
        for (int i = 0; i < 16384; i++) sum = sum * 33 + block[i];
        size = sizeof on;
        getsockopt(in, IPPROTO_TCP, TCP_NODELAY, &on, &size);
        printf("sum %u datagram %zd nodelay %d\n", sum, recv(pair[1], block, sizeof block, 0), on);
        fflush(stdout);
        usleep(33000);
    }
    send(in, &sum, sizeof sum, 0);
    wait(&status);
    return status != 0;
}
