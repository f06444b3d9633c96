"""Runs that begin from a record, as those of the command line and of sweeps do."""
