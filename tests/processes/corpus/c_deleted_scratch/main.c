/* An out-of-core computation keeps its blocks in scratch files that have no name any more. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

int main(void) {
    static unsigned block[5003];
    int scratch = open("scratch.bin", O_RDWR | O_CREAT, 0600);
    unlink("scratch.bin");
    FILE *notes = tmpfile();
    for (int step = 0; step < 40; step++) {
        if (step && pread(scratch, block, sizeof block, step / 2 * sizeof block) != sizeof block) return 1;
        for (int sweep = 0; sweep < 1500; sweep++)
            for (int i = 1; i < 5003; i++) block[i] += block[i - 1] * 69069 + step + 1;
        if (write(scratch, block, sizeof block) != sizeof block) return 1;
        struct stat status;
        fstat(scratch, &status);
        fprintf(notes, "block %d ends with %u\n", step, block[5002]);
        fflush(notes);
        printf("step %d size %ld links %ld value %u\n", step, status.st_size, status.st_nlink, block[99]);
        fflush(stdout);
        usleep(35000);
    }
    rewind(notes);
    for (int c; (c = getc(notes)) != EOF;) putchar(c);
    return 0;
}
