/* This integrates the Lorenz system in long double, rounding upward, while its heap and its stack grow. */
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>

struct point { long double x, y, z; struct point *previous; };

static long double descend(struct point *last, int depth) {
    volatile char scratch[20000];
    for (int i = 0; i < 20000; i++) scratch[i] = i + depth;
    long double x = last->x, y = last->y, z = last->z;
    for (int i = 0; i < 2000; i++) {
        for (int k = 0; k < 2000; k++) {
            long double dx = 10 * (y - x), dy = x * (28 - z) - y, dz = x * y - 8 * z / 3;
            x += 1e-4L * dx, y += 1e-4L * dy, z += 1e-4L * dz;
        }
        struct point *next = malloc(sizeof *next);
        *next = (struct point){x, y, z, last};
        last = next;
    }
    printf("depth %d at %La %La %La\n", depth, x, y, z);
    fflush(stdout);
    long double sum = depth < 40 ? descend(last, depth + 1) : 0;
    for (; last; last = last->previous) sum += last->z;
    return sum + scratch[depth * 7];
}

int main(void) {
    struct point start = {1, 1, 1, NULL};
    fesetround(FE_UPWARD);
    printf("sum %La\n", descend(&start, 1));
    return 0;
}
