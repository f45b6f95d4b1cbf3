"""Saves and restores file descriptors, and the pipes, sockets and other objects behind them."""
