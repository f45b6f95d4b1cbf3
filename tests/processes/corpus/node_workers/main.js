// Worker threads fill the rows of a Mandelbrot picture in a shared buffer.
const { Worker, isMainThread, parentPort, workerData } = require("worker_threads");
const { once } = require("events");
const W = 1200, ROWS = 80;

if (isMainThread) {
  (async () => {
    const picture = new Int32Array(new SharedArrayBuffer(4 * W * ROWS));
    const workers = [0, 1].map(() => new Worker(__filename, { workerData: picture }));
    for (let row = 0; row < ROWS; row += 2) {
      const sums = await Promise.all(workers.map((w, i) => (w.postMessage(row + i), once(w, "message"))));
      console.log("rows", row, sums.join(" "));
      await new Promise((resolve) => setTimeout(resolve, 20));
    }
    await Promise.all(workers.map((w) => w.terminate()));
    require("fs").writeFileSync("picture.bin", picture);
  })();
} else {
  parentPort.on("message", (row) => {
    let sum = 0;
    for (let i = 0; i < W; i++) {
      let x = 0, y = 0, n = 0;
      for (; n < 8000 && x * x + y * y < 4; n++) {
        const next = x * x - y * y + (2.5 * i) / W - 2;
        y = 2 * x * y + row / 160;
        x = next;
      }
      sum += Atomics.store(workerData, row * W + i, n);
    }
    parentPort.postMessage(sum);
  });
}
