"""The coordinator: the home of a pool's jobs."""
