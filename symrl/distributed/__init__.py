"""Work that is spread over processes or machines with Ray. Nothing here imports TensorFlow."""
