"""How a model is run: on which device, in what pieces, and through which compiled loops. `compiled` loads no torch."""
