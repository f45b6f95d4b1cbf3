"""Reads Slurm batch scripts."""
