"""Traces TensorFlow functions and NumPy functions, and reads both into the IR."""
