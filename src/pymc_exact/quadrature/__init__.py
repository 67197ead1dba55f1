"""Arrays only: a log density of θ in, weighted nodes and draws of θ out."""
