"""Reads DAGMan's files, and decides which of a DAG's nodes run next. Nothing here does any I/O.

`statements` splits a file, `reader` builds the `graph` from that, `progress` is the state of one run, and
`rescue` reads and writes the file that says which nodes are done.
"""
