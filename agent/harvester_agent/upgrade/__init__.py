"""The agent's part in an upgrade, which needs no privilege. The updater in `install/` does the rest."""
