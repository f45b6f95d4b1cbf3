/* This solves the heat equation on a plate by Jacobi iteration, and logs through a buffered file. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#define N 400

int main(void) {
    double (*u)[N] = calloc(N, sizeof *u), (*v)[N] = calloc(N, sizeof *v);
    FILE *log = fopen("residuals.txt", "w");
    for (int i = 0; i < N; i++) u[0][i] = v[0][i] = 100 * sin(M_PI * i / N);
    for (int step = 1; step <= 9000; step++) {
        double residual = 0;
        for (int i = 1; i < N - 1; i++)
            for (int j = 1; j < N - 1; j++) {
                v[i][j] = 0.25 * (u[i - 1][j] + u[i + 1][j] + u[i][j - 1] + u[i][j + 1]);
                residual += fabs(v[i][j] - u[i][j]);
            }
        double (*swap)[N] = u;
        u = v;
        v = swap;
        fprintf(log, "%d %.17g\n", step, residual);
        if (step % 200 == 0) {
            printf("step %d residual %.17g\n", step, residual);
            fflush(stdout);
        }
    }
    FILE *out = fopen("plate.bin", "wb");
    fwrite(u, sizeof *u, N, out);
    return fclose(out) || fclose(log);
}
