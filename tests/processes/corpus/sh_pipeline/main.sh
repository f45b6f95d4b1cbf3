# A long pipeline stays full, because its last stage is the slowest.
set -eu
export LC_ALL=C
seq 1 120000 | awk '{ print $1, ($1 * $1) % 9973 }' | sed 's/ /,/' | tee table.csv | gzip -n | gzip -d |
    tr , ' ' | {
    total=0
    while read -r number residue; do
        total=$(((total * 31 + residue) % 1000003))
        if [ $((number % 3000)) = 0 ]; then
            echo "row $number total $total"
            sleep 0.03
        fi
    done
}
cksum table.csv
