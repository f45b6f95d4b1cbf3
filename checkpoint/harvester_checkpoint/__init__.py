"""Stores files and memory as chunks, and saves and resumes a job from inside its sandbox."""
