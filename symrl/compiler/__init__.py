"""From Python functions on tensors to something that runs.

    function -> staging -> reading -> IR -> passes -> backends.native, backends.numpy
                        -> backends.xla, backends.graph

The IR, its passes and the back ends that take it never import TensorFlow, so workers start at once.
"""
