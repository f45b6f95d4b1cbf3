"""Builds conda environments with py-rattler, which only the programs that the agent starts import."""
