"""Reads HTCondor's submit files. The entry point is `reader.read_submit_file`."""
