"""Writes policies as SavedModel, ONNX and LiteRT models, and as C headers."""

from symrl.export.model import Model as Model
from symrl.export.writing import format_of as format_of
from symrl.export.writing import write_model as write_model
