"""Defines the image of a saved job, which is typed records followed by parts that hold bulk data."""
