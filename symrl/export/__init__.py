"""Writes policies as SavedModel, ONNX and LiteRT models."""

from symrl.export.model import Model as Model
from symrl.export.writing import write_model as write_model
