// A pool of threads finds the longest Collatz chains, and passes results and exceptions through futures.
#include <condition_variable>
#include <fstream>
#include <future>
#include <iostream>
#include <map>
#include <queue>
#include <thread>
#include <vector>

static int longest(long block) {
    int best = 0;
    for (long start = block * 140000 + 1; start <= (block + 1) * 140000; start++) {
        int length = 0;
        for (long n = start; n != 1; length++) n = n % 2 ? 3 * n + 1 : n / 2;
        best = std::max(best, length);
    }
    if (block % 7 == 6) throw std::runtime_error("rejected at " + std::to_string(best));
    return best;
}

int main() {
    std::mutex mutex;
    std::condition_variable ready;
    std::queue<std::packaged_task<int()>> tasks;
    std::vector<std::thread> pool;
    std::map<int, int> counts;
    bool done = false;
    for (int i = 0; i < 3; i++)
        pool.emplace_back([&] {
            for (;;) {
                std::unique_lock lock(mutex);
                while (!done && tasks.empty()) ready.wait_for(lock, std::chrono::seconds(1));
                if (done) return;
                auto task = std::move(tasks.front());
                tasks.pop();
                lock.unlock();
                task();
            }
        });
    for (long batch = 0; batch < 30; batch++) {
        std::vector<std::future<int>> futures;
        for (long block : {2 * batch, 2 * batch + 1}) {
            std::lock_guard lock(mutex);
            futures.push_back(tasks.emplace([block] { return longest(block); }).get_future());
            ready.notify_one();
        }
        for (auto &future : futures) try {
            int length = future.get();
            counts[length]++;
            std::cout << "batch " << batch << " longest " << length << std::endl;
        } catch (const std::exception &error) {
            std::cout << "batch " << batch << ' ' << error.what() << std::endl;
        }
    }
    mutex.lock(), done = true, mutex.unlock();
    ready.notify_all();
    for (auto &thread : pool) thread.join();
    std::ofstream out("lengths.txt");
    for (auto [length, count] : counts) out << length << ' ' << count << '\n';
}
