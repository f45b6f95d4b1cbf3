"""The `harvester` and `remote-run` commands."""
