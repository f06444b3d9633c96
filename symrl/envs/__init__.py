"""Making environments, and stepping them."""
