#!/bin/sh
# Counts the primes below ten million with a pipeline of four programs.
#   sh primes.sh        or        remote-run sh primes.sh
seq 10000000 | factor | awk '
    BEGIN { print "below,primes" }
    NF == 2 { count++ }
    NR % 1000000 == 0 { print NR "," count; fflush() }
' | tee primes.csv
