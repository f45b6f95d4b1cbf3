"""Turns measurements into rows, each with its aim. A function NAME_rows is the benchmark NAME."""
