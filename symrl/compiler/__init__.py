"""From Python functions on tensors or arrays to something that runs.

    frontend  traces a function, and reads it into the IR; `tf_ops` has a rule for each operation
    ir        the few operations that everything is built from, and what they mean
    passes    simplify a program
    backends  native code, C and NumPy take the IR; XLA and TensorFlow take the traced graph
    runtime   chooses a back end, feeds it and runs it

The IR, its passes and the back ends that take it never import TensorFlow, so workers start at once.
"""
