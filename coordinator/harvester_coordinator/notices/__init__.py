"""Sends the notices of `--notify`.

The core decides when a notice is due, and stores it with its job. `destinations` decides where one may go,
and the `notifier` runs `send` as a process of its own for each try. A URL may hold a password, so no error,
log or history ever quotes one.
"""
