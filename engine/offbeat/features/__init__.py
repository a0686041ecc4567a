"""What models see of a window: its readings by variable, less the wild ones, and numbers that describe each series.

Also what its neighbours say, and variables derived from others. It reads windows, and changes none.
"""
