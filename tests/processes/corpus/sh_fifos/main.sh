# Stages talk through named pipes. One of them waits to open its pipe until the others have finished.
set -eu
mkfifo requests replies summary
(while read -r n; do
    sleep 0.04
    echo $((n * n * n % 10007))
done <requests >replies) &
cksum <summary >summary.txt &
exec 3>requests 4<replies
value=2
for step in $(seq 45); do
    echo $((value + step)) >&3
    read -r value <&4
    echo "step $step value $value"
    echo "$value" >>values.txt
done
exec 3>&- 4<&-
cat values.txt >summary
wait
rm requests replies summary
cat summary.txt
