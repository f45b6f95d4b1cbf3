"""Unpacks the layers of an image. An agent runs this package by itself in a sandbox, beside zstandard."""

IMAGE_IS_AT_FAULT = 65
"""The program exits with this if the image could be unpacked on no machine."""
