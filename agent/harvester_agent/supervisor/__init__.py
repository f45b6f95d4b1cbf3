"""Starts one guest at idle priority inside its sandbox, and makes sure that nothing of it outlives the agent.

The supervisor runs as a program of its own, in a bare interpreter, so it imports nothing else of Harvester.
On Linux it is a subreaper, so its descendants are exactly the guest's processes. On macOS an orphan is found
only while it stays in the guest's process group.

It kills all of those processes in three cases: soon after the main one ends; when its socket to the agent
closes, which happens however the agent dies; and when a later attempt on the same host asks for the job's
folder, by writing to the takeover pipe.

It may be started before its guest is ready. The agent then sends the guest's descriptors and a plan through
the socket, and the supervisor answers with the guest's pid. If the guest ends by itself, the supervisor later
sends its status, and the memory at which the kernel stopped it, or 0.

Through a second socket, the agent can have more commands started in the guest's sandbox. See `execs.py`.
"""

OWN_PID = "{pid}"
"""The control variable may start with this, which becomes the guest's pid."""

EXEC_STARTED = b"started"
"""A command of `harvester exec` is inside the sandbox once this has been sent."""
