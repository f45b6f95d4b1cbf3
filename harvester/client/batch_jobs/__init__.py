"""Submits the jobs that batch files describe, and follows them."""
