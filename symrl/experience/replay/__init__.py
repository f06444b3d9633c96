"""Replays: their storage, priorities and reward smoothing."""
