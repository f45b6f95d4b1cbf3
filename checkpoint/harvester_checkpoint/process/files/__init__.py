"""Finds the files that a job has open or mapped, and provides them again after a move."""
