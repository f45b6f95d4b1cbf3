"""Serves the streams by which a job's user reaches it while it runs."""
