# This splits data into many files, and then searches, sorts, archives and unpacks them.
set -eu
export LC_ALL=C
for batch in 1 2 3 4 5 6 7 8; do
    mkdir -p "data/$batch" unpacked
    awk -v x="$batch" 'BEGIN { for (i = 0; i < 50000; i++) printf "%d\n", x = x * 16807 % 2147483647 }' |
        split -l 2000 - "data/$batch/part-"
    find "data/$batch" -type f -exec cat {} + | sort -n -S 200K -T . | gzip -n >"sorted-$batch.gz"
    echo "batch $batch sorted $(cksum <"sorted-$batch.gz")"
    tar --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=755 -c "data/$batch" |
        gzip -n >"batch-$batch.tar.gz"
    tar -xzf "batch-$batch.tar.gz" -C unpacked --no-same-owner
    echo "batch $batch unpacked $(find unpacked -type f -print0 | sort -z | xargs -0 cat | cksum)"
done
diff -r data unpacked/data
rm -r unpacked
