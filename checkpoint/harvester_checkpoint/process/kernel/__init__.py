"""Wraps the interfaces of Linux on x86-64 that the standard library lacks."""
