"""Works through a DAG on the submitter's machine, as DAGMan does on its access point.

`driver` runs a DAG and its sub-DAGs to their end. A `run` carries out the steps that one DAG's state machine
asks for, with `scripts` and `node_jobs`, and keeps its progress in the `files` beside the DAG's own.
`detached` does all that in the background, and `preview` shows what would be done.
"""
