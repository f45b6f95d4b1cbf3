"""Submits the jobs of batch files, and brings their logs and results into the user's folder by itself.

`submitting` sends a job, and `recording` notes beforehand that it is to be followed. All such `records` lie
in the member's folder. One `follower` serves them: in a process that `background` starts, or in a thread of
the command that owns a private pool. Commands learn what has been delivered only from the records, which is
what `waiting` does. `listeners` and `drivers` let HTCondor's user log and DAGs take part.
"""
