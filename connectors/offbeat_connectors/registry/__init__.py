"""Avro, Protobuf and JSON Schema records with a schema registry's framing, as JSON. It needs the `registry` extra."""
