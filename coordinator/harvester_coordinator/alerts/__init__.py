"""Tells the admin when machines are lost or failing, or a disk runs low, and when that is over.

`debouncing` decides which changes are worth a message, `wording` writes it, and the `alerter` looks at the
site and sends it.
"""
