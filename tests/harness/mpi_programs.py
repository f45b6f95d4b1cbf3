"""Small MPI programs. Each rank prints its number, the number of ranks, and a sum over all of them."""

C = """
    #include <mpi.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    #include <unistd.h>

    int main(int count, char **words) {
        const char *mode = count > 1 ? words[1] : "";
        int rank, size, sum, stays = 1;
        MPI_Init(&count, &words);
        MPI_Comm_rank(MPI_COMM_WORLD, &rank);
        MPI_Comm_size(MPI_COMM_WORLD, &size);
        if (rank == 1 && !strcmp(mode, "abort")) MPI_Abort(MPI_COMM_WORLD, 7);
        if (rank == 1 && !strcmp(mode, "exit")) exit(5);
        /* In this mode the ranks pass large messages until the job has left the machine "first". */
        for (int round = 0; stays && !strcmp(mode, "move"); round++) {
            static int mine[100000], all[100000];
            char machine[64] = "";
            for (int i = 0; i < 100000; i++) mine[i] = round + i;
            MPI_Allreduce(mine, all, 100000, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
            for (int i = 0; i < 100000; i++) if (all[i] != size * mine[i]) abort();
            if (round == 0 && rank == 0) puts("started"), fflush(stdout);
            FILE *file = fopen(getenv("HARVESTER_MACHINE_FILE"), "r");
            stays = fgets(machine, sizeof machine, file) == NULL || !strcmp(machine, "first");
            fclose(file);
            MPI_Bcast(&stays, 1, MPI_INT, 0, MPI_COMM_WORLD);
            usleep(50000);
        }
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        printf("%d of %d sum %d\\n", rank, size, sum);
        return MPI_Finalize();
    }
"""
FORTRAN = """
    program ranks
      use mpi
      integer :: rank, size, total, error
      call MPI_Init(error)
      call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
      call MPI_Comm_size(MPI_COMM_WORLD, size, error)
      call MPI_Allreduce(rank, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
      print '(i0, " of ", i0, " sum ", i0)', rank, size, total
      call MPI_Finalize(error)
    end program
"""
PYTHON = """
    from mpi4py.MPI import COMM_WORLD as world
    print(f"{world.rank} of {world.size} sum {world.allreduce(world.rank)}\\n", end="")
"""


def lines_of(ranks):
    return [f"{rank} of {ranks} sum {sum(range(ranks))}" for rank in range(ranks)]
