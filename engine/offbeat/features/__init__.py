"""What models see of a window: its readings by variable, less the wild ones, and numbers that describe each series.

It reads windows, and changes none.
"""
