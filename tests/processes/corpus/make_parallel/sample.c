/* This prints a random sample that depends only on its name. */
#include <stdio.h>

int main(int argc, char **argv) {
    unsigned long x = argc;
    for (char *c = argv[1]; *c; c++) x = x * 131 + *c;
    for (int line = 0; line < 1000; line++) {
        for (int i = 0; i < 8000; i++) x = x * 6364136223846793005UL + (x >> 31);
        printf("%lu\n", x >> 40);
    }
    return 0;
}
