"""Stops processes and threads, makes them again, and carries what the kernel keeps for each."""
