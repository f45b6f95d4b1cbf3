import java.nio.file.*;
import java.util.*;
import java.util.concurrent.*;

/** A pool of threads counts primes, while a scheduled task hands out the turns. */
public class Main {
    static long primes(int from, int to) {
        long count = 0;
        for (int n = from | 1; n < to; n += 2) {
            int d = 3;
            while (d * d <= n && n % d != 0) d += 2;
            if (d * d > n) count++;
        }
        return count;
    }

    public static void main(String[] args) throws Exception {
        ExecutorService pool = Executors.newFixedThreadPool(3);
        ScheduledExecutorService clock = Executors.newSingleThreadScheduledExecutor();
        Semaphore turns = new Semaphore(0);
        clock.scheduleWithFixedDelay(turns::release, 0, 45, TimeUnit.MILLISECONDS);
        try (var out = Files.newBufferedWriter(Path.of("counts.txt"))) {
            for (int round = 1; round <= 40; round++) {
                turns.acquire();
                List<Future<Long>> parts = new ArrayList<>();
                for (int part = 0; part < 4; part++) {
                    int from = (round * 4 + part) * 40000;
                    parts.add(pool.submit(() -> primes(from, from + 40000)));
                }
                long total = 0;
                for (var part : parts) total += part.get();
                System.out.println("round " + round + " primes " + total);
                out.write(total + "\n");
            }
        }
        pool.shutdown();
        clock.shutdown();
    }
}
