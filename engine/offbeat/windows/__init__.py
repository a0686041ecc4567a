"""What is kept of each entity: its clock, its recent readings as a grid and its sub-windows, and its long memory.

It takes checked readings as plain arrays. It does no I/O, reads no clock, and loads no torch.
"""
