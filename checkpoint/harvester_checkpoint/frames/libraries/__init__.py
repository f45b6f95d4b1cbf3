"""Carries the state inside libraries, whichever they are.

A resumed job imports its libraries again, in the same order. So all that an import made can be named by the
way that leads to it, and only what has changed since must be saved: a setting, a registry, a patch or a
cache.

`parts`, `baseline` and `imports` run as every job starts, so they import nothing that Python has not already.
"""
