# This tallies random walks in an array, and sends the tally through a pipe to sort.
BEGIN {
    state = 7
    sorter = "LC_ALL=C sort -n > ends.txt"
    for (round = 1; round <= 40; round++) {
        for (walk = 0; walk < 500; walk++) {
            x = 0
            for (step = 0; step < 900; step++) {
                state = (state * 16807) % 2147483647
                x += state > 1073741823 ? 1 : -1
            }
            ends[x]++
            squares += x * x
            print x, round, walk | sorter
        }
        printf "round %d variance %.6f returns %d\n", round, squares / (500 * round), ends[0]
        fflush()
    }
    close(sorter)
}
