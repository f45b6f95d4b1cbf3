"""Gives a job the Python and the packages that were pinned when it was submitted."""
