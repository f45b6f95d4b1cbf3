"""The agent's decisions. Events and the time go in, actions come out, and nothing here does I/O.

Time is monotonic, and goes on while the machine sleeps.
"""
