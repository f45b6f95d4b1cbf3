"""Holds the programs that run inside a sandbox: the two batch workers, and Dask's worker.

They run in the job's Python, and need none of our dependencies. Each is always the agent's own copy, so the
protocol of a batch worker needs no version.

The agent writes a request to REQUEST_FILE, and its length to a pipe. The worker sends a REPLY when it is
ready, and another after each request, followed by the request's value.

A request to an executor's worker lists several calls, since waking the agent for each would cost more than a
quick call does. The worker makes the first, and each reply says whether it goes on to the next. It does not
after the request's deadline, so that the agent can then give the rest to another worker.
"""

import struct

REQUEST_FILE = "request"
STDIN_FILE = "stdin"
PARTS_FOLDER = "parts"
MARSHAL_VERSION = 4
LENGTH = struct.Struct(">I")
REPLY = struct.Struct(">q??QQQ")
"""A reply holds the exit status, whether the worker now exits, whether it goes on, and the value's length.

Then come a command's cpu time in microseconds and its largest process's peak in bytes, or 0 if not known.
"""
RAISED = 1
"""This is the status of a call that has raised an exception."""
NOT_INITIALIZED = 2
"""This is the status of a call that was not made, because the executor's initializer has raised."""
