"""Finds out why a machine does not lend, and says what to do about it."""
