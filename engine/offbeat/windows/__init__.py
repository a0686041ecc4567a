"""What is kept of each entity: its clock, and its recent readings as a grid and its sub-windows.

It takes checked readings as plain arrays. It does no I/O, reads no clock, and loads no torch.
"""
