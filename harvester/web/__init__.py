"""Serves the web page, the REST API and the metrics.

This is a client of the coordinator, with one member's key. So whoever has its token can do what that member
can do in the pool, and nothing else: no request reads this machine's files or variables.
"""
