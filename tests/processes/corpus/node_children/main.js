// A driver asks a forked model for samples, and has a shell pipeline summarize each.
const { fork, exec } = require("child_process"), { once } = require("events");

if (process.send) {
  let x = 1;
  process.on("message", (count) => {
    setTimeout(() => process.send(Array.from({ length: count }, () => (x = (x * 48271) % 2147483647))), 25);
  });
} else {
  (async () => {
    const model = fork(__filename);
    for (let round = 0; round < 30; round++) {
      model.send(3000);
      const [sample] = await once(model, "message");
      const text = await new Promise((resolve, reject) => {
        const done = (error, out) => (error ? reject(error) : resolve(out));
        exec("sleep 0.02; sort -n | cksum", done).stdin.end(sample.join("\n"));
      });
      console.log("round", round, text.trim());
    }
    model.disconnect();
    console.log("the model ended with", (await once(model, "exit"))[0]);
  })();
}
