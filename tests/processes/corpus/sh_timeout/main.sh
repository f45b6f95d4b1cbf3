# Every trial runs under a time limit. Some never end, and must be stopped by it.
for trial in 1 2 3 4 5 6; do
    timeout 3600 awk -v n="$trial" 'BEGIN { for (i = 1; i < 2000000; i++) s += 1 / (i + n); printf "%.12f\n", s }'
    echo "trial $trial ended with $?"
    timeout 0.15 sleep 3600
    echo "the sleeper ended with $?"
    timeout --foreground --preserve-status 0.1 sh -c 'while :; do :; done'
    echo "the spinner ended with $?"
done
