"""The release. Formats and protocols have versions of their own."""

__version__ = "0.1.0"
