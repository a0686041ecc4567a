"""ReIMTS: its levels of sub-windows, the choice of their periods, and the backbones that it can wrap."""
