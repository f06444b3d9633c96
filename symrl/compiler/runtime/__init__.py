"""Chooses a back end for what has been traced, feeds it, and runs it."""
