"""Subinterpreters, each with a thread and a lock of its own, evaluate sums."""

from concurrent.futures import InterpreterPoolExecutor

sums = [f"sum(i * i % {m} for i in range(800000))" for m in range(1000, 1050)]
with InterpreterPoolExecutor(2) as pool:
    for text, value in zip(sums, pool.map(eval, sums, [{}] * len(sums))):
        print(text, value, flush=True)
