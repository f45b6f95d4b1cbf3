// A timer paces a simulation, whose frames are compressed and written by the thread pool.
const fs = require("fs"), zlib = require("zlib"), crypto = require("crypto"), { promisify } = require("util");
const { setInterval } = require("timers/promises");

(async () => {
  const out = await fs.promises.open("frames.bin", "w");
  const cells = Float64Array.from({ length: 5000 }, (_, i) => (i + 0.5) / 5000);
  const watchdog = setTimeout(() => process.exit(1), 3600e3);
  let frame = 0;
  for await (const _ of setInterval(45)) {
    for (let k = 0; k < 300; k++)
      for (let i = 1; i < cells.length; i++) cells[i] = 3.7 * cells[i] * (1 - cells[i]) + 0.02 * cells[i - 1];
    const packed = await promisify(zlib.deflate)(Buffer.from(cells.buffer));
    await out.write(packed);
    console.log("frame", frame, crypto.createHash("sha1").update(packed).digest("hex"));
    if (++frame === 40) break;
  }
  clearTimeout(watchdog);
  await out.close();
})();
