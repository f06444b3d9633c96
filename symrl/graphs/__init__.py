"""Graphs say what to compute. They hold no numbers and do no I/O."""

from symrl.graphs import initializers
from symrl.graphs.convolution import cnn, conv
from symrl.graphs.distributions import Categorical, DiagonalGaussian, SquashedGaussian
from symrl.graphs.graph import Graph
from symrl.graphs.hook import inject_gradient
from symrl.graphs.layers import batch_norm, dense, dropout, layer_norm, mlp
from symrl.graphs.recurrent import gru, lstm
from symrl.graphs.scope import Scope

__all__ = [
    "Categorical",
    "DiagonalGaussian",
    "Graph",
    "Scope",
    "SquashedGaussian",
    "batch_norm",
    "cnn",
    "conv",
    "dense",
    "dropout",
    "gru",
    "initializers",
    "inject_gradient",
    "layer_norm",
    "lstm",
    "mlp",
]
