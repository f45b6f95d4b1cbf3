"""Compares a plain run of a job with one that is moved many times. It needs no pool."""
