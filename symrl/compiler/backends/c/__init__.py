"""Writes a program as one C99 function, which is C++ too. It uses no heap and no mutable global."""

from symrl.compiler.backends.c.expressions import c_type as c_type
from symrl.compiler.backends.c.function import Function as Function
