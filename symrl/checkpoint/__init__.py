"""Atomic files, checkpoints, and objects as records that hold no code."""
