"""Writes graphs as SavedModel, ONNX and LiteRT models, and as C headers."""
