"""Slurm's commands, as people and tools call them from outside a job.

`folder` makes the programs, and each of them runs the module of its name. The listings are pure functions of
`records`, which `queries` reads from the pool.
"""
