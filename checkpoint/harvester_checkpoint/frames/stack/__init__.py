"""Reads running and suspended frames, and builds the code that goes on from where they stood."""
