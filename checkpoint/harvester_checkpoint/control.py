"""What a job's runtime and its agent agree on.

The agent asks for a checkpoint by setting the one byte of FLAG_FILE, which the job has mapped, so a safe
point costs one read of memory. The job speaks over an inherited socket, a line of JSON at a time, and
waits for a line in answer. The runtime is always the agent's own copy, so this protocol needs no version.
"""

VARIABLE = "HARVESTER_CONTROL"
"""`PID:DESCRIPTOR:FOLDER`: the one process that may be saved, its socket, and a folder with the following."""

WORK_LINK = "work"
FLAG_FILE = "flag"
MEMORY_FILE = "memory"
LIBRARIES_LINK = "libraries"
"""Leads to the agent's cloudpickle and dill."""

HELLO = "hello"
"""The job has reached `harvester.state()`. The answer is true if files and memory have been put back."""
RESUMED = "resumed"
UNLOADABLE = "unloadable"
SAVED = "saved"
"""Memory is written and files are flushed. The answer comes when the job may go on."""
REFUSED = "refused"
