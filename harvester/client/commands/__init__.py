"""Finds what a job's command runs, by reading it and its shell scripts, and sends what desktops lack."""
