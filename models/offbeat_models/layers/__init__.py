"""Layers that several networks share. They see a Batch, and know of no particular model."""
