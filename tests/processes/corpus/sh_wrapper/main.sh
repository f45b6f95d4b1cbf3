# A typical wrapper makes a scratch folder, runs a model for each parameter, and cleans up in a trap.
set -eu
scratch=$(mktemp -d)
trap 'rm -r "$scratch"; echo "cleaned up"' EXIT
exec 3>results.txt
while read -r rate; do
    cat >"$scratch/model.awk" <<END
BEGIN { x = 0.3; for (i = 0; i < 1700000; i++) { x = $rate * x * (1 - x); s += x } printf "%.12f\n", s / i }
END
    mean=$(awk -f "$scratch/model.awk")
    echo "$rate $mean" >&3
    echo "rate $rate mean $mean"
done <rates.txt
