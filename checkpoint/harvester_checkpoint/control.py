"""What a job's runtime and its agent agree on.

The agent asks for a checkpoint by setting the one byte of FLAG_FILE, which the job has mapped, so a safe
point costs one read of memory. The job speaks over two inherited pipes, a line of JSON at a time, and
waits for a line in answer. The runtime is always the agent's own copy, so this protocol needs no version.
"""

VARIABLE = "HARVESTER_CONTROL"
"""`PID:IN:OUT:FOLDER`: the one process that may be saved, its pipes, and a folder with the following.

Windows cannot tell a process its own id, so there PID is its parent's, and the pipes are handles.
"""

FLAG_FILE = "flag"
MEMORY_FILE = "memory"
PLACES_FILE = "places"
"""In JSON: the job's folder, and that of the agent's cloudpickle and dill."""

HELLO = "hello"
"""The job has reached `harvester.state()`. The answer is true if files and memory have been put back."""
RESUMED = "resumed"
UNLOADABLE = "unloadable"
SAVED = "saved"
"""Memory is written and files are flushed. The answer comes when the job may go on."""
REFUSED = "refused"
