"""From decoded rows to journal batches: names, units, ranges, corrections and routing.

It may use the settings and the connectors' decoders. It does no I/O, reads no clock, and loads no torch.
"""
