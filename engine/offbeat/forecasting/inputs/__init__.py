"""A network's inputs, in two forms: `absolute`, standardised per variable, and `relative`, to each series' window.

`common` has what both give, and both need. `surroundings` adds neighbours and constants to either.
"""
