"""Environments that are graphs, and so run inside the compiled loop."""
