"""The IR: its nodes, the array operations that are built from them, and what each means."""
