# xargs runs three compressions at a time, and a file lock guards their common counter.
set -eu
echo 0 >counter
for round in 1 2 3 4 5 6 7 8 9 10; do
    seq 6 | xargs -P 3 -I {} sh -c '
        seq "$1" "$2" 60000 | xz -1 -T 1 >"series-$2.xz"
        flock counter.lock sh -c "n=\$(cat counter); sleep 0.025; echo \$((n + $2)) >counter"' - "$round" {}
    echo "round $round counter $(cat counter) $(cat series-?.xz | cksum)"
done
