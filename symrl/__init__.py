"""symrl."""
