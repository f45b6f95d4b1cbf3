"""The owner's say: a pause, rules, and the socket through which they are given."""
