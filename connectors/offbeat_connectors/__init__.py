"""Kafka, files and wire formats, to and from one readings frame. Knows nothing of the engine or the models."""
