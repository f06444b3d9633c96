"""Executors bind a graph to parameters and run it."""

from symrl.executors.batch import Executor
from symrl.executors.compiled import Compiled, Context
from symrl.executors.parameters import Parameters
from symrl.executors.single import SingleExecutor

__all__ = ["Compiled", "Context", "Executor", "Parameters", "SingleExecutor"]
