# With job control, each job has a process group. One job is kept stopped while the others run.
set -m
trap 'echo "the driver was signalled"' USR1
(until [ -e go ]; do sleep 0.05; done; echo "the stopped job finished" >late.txt; exit 7) &
stopped=$!
kill -STOP -- -"$stopped"
sleep 3600 | cat &
touch go
for round in {1..15}; do
    pids=()
    for part in 1 2 3; do
        (sleep 0.11; seq $((round * part * 1000)) | cksum >"part-$part.txt"; exit "$part") &
        pids+=($!)
    done
    codes=
    for pid in "${pids[@]}"; do
        wait "$pid"
        codes+=" $?"
    done
    ((round % 5)) || kill -USR1 $$
    echo "round $round codes$codes $(cat part-?.txt | cksum) late $(cat late.txt 2>/dev/null)"
done 2>/dev/null
kill -CONT -- -"$stopped"
until [ -s late.txt ]; do sleep 0.02; done
cat late.txt
kill %2
wait 2>/dev/null
echo "all jobs ended"
