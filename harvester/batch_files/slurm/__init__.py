"""Reads Slurm batch scripts. The entry points are `command_line.parse_options` and `reader.read_job`."""
