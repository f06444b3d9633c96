"""Updaters turn named gradients into new parameters."""

from symrl.updaters.constraints import UnitLength
from symrl.updaters.optimizers import SGD, Adam, RMSProp
from symrl.updaters.updater import Updater

__all__ = ["SGD", "Adam", "RMSProp", "UnitLength", "Updater"]
