/*
 * alltoall BYTES ROUNDS [COMMAND]: all-to-alls of BYTES for each pair of ranks, with checked results.
 *
 * A short first round connects the ranks, and is not timed. After it, rank 0 runs COMMAND.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, ranks;

/* Differs for each round, sender, receiver and place. */
static long item(long round, long from, long to, long index)
{
    return ((index * 1000 + round) * ranks + from) * ranks + to;
}

static double exchange(long round, long count, long *out, long *in)
{
    for (long i = 0; i < count * ranks; i++)
        out[i] = item(round, rank, i / count, i % count);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    MPI_Alltoall(out, count, MPI_LONG, in, count, MPI_LONG, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = MPI_Wtime() - start;
    for (long i = 0; i < count * ranks; i++) {
        if (in[i] != item(round, i / count, rank, i % count)) {
            fprintf(stderr, "rank %d: item %ld of round %ld is wrong\n", rank, i, round);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    return seconds;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    long count = atol(argv[1]) / sizeof(long), rounds = atol(argv[2]);
    long *out = calloc(count * ranks, sizeof *out), *in = calloc(count * ranks, sizeof *in);

    exchange(0, count < 4096 ? count : 4096, out, in);
    if (rank == 0 && argc > 3 && system(argv[3]) != 0)
        MPI_Abort(MPI_COMM_WORLD, 1);
    double seconds = 0;
    for (long round = 1; round <= rounds; round++)
        seconds += exchange(round, count, out, in);

    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0)
        printf("all results are right; a round takes %.0f ms\n", 1000 * seconds / rounds);
    free(out);
    free(in);
    return MPI_Finalize();
}
