# This joins two slow streams by process substitution, and keeps a coprocess as a calculator.
set -euo pipefail
series() {
    for ((i = 1; i <= 45; i++)); do
        echo $((i ** $1 % 1013))
        sleep 0.04
    done
}
coproc CALCULATOR { while read -r expression; do echo $((expression)); done; }
exec 5> >(gzip -n >products.gz)
compressor=$!
while read -r square cube; do
    echo "$square * $cube" >&"${CALCULATOR[1]}"
    read -r product <&"${CALCULATOR[0]}"
    echo "$square x $cube = $product"
    echo "$product" >&5
done < <(stdbuf -oL paste <(series 2) <(series 3))
exec 5>&-
wait "$compressor"
diff <(gzip -dc products.gz | wc -l) <(echo 45)
