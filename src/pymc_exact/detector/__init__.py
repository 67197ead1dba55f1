"""The only reader of PyTensor graphs: a model in, its structure and rows out."""
