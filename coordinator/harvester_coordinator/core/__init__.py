"""The coordinator's decisions. Events and the time go in, actions come out, and nothing here does I/O.

Time is the home's own clock: it never jumps, and stands still while the coordinator is down.
"""
