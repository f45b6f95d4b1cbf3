"""Keeps jobs' inputs, checkpoints and downloads for later jobs. `docs/data.md` has the rules."""
