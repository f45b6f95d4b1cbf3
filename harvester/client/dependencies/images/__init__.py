"""Pins the image that `--image` names, and has its layers travel with the job.

Only the submitter talks to a registry, so agents need neither a network nor a login.
"""
