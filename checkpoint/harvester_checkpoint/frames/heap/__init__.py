"""Writes a graph of objects so that it comes back the same in every way that a program can tell.

`pickle` is not enough. It lets classes choose what to leave out, and it loses shared memory, the order of
sets, the identity of a library's objects, and all of a script's own classes, functions and generators.
"""
