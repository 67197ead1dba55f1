"""From proven expressions to arrays: constant rows, and functions of θ."""
