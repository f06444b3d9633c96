"""Checks, nests, randomness and spaces: what every other package builds on."""
