"""Saves and restores address spaces."""
