# A monitor follows the log of a simulation until that says it has converged.
set -eu
: >run.log
mkfifo lines
(
    for step in $(seq 45); do
        echo "step $step error $((1000000 / (step * step)))"
        sleep 0.04
    done
    echo converged
) >>run.log &
tail -n +1 -f run.log >lines &
follower=$!
while read -r line && [ "$line" != converged ]; do
    echo "saw $line"
done <lines
kill "$follower" 2>/dev/null || true
wait
rm lines
