"""Chunks, manifests and trees, and the runtime that saves a job from the inside."""
