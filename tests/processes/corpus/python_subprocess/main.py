"""A driver talks to a long-lived solver, and runs short commands between its answers."""

import subprocess, sys

SOLVER = "import sys\nfor line in sys.stdin: print(sum(pow(i, int(line), 10007) for i in range(40000)), flush=True)"
solver = subprocess.Popen(
    [sys.executable, "-c", SOLVER],
    stdin=subprocess.PIPE,
    stdout=subprocess.PIPE,
    text=True,
    start_new_session=True,
)
with open("commands.log", "w") as log:
    for n in range(2, 37):
        print(n, file=solver.stdin, flush=True)
        answer = solver.stdout.readline().strip()
        digest = subprocess.check_output(
            "sleep 0.03; cksum", shell=True, input=answer * 30000, text=True, timeout=3600
        )
        code = subprocess.call(["sh", "-c", f"echo {answer}; exit {n % 3}"], stdout=log)
        print(n, answer, digest.strip(), code, flush=True)
solver.stdin.close()
print("the solver ended with", solver.wait())
