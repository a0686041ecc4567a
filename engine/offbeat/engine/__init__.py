"""One journal partition's Engine: it applies batches to windows, and issues and scores forecasts.

It joins the folders above it, does no I/O and reads no clock. `offbeat.snapshot` stores it.
"""
