"""Everything that touches the outside: wire `formats`, `files`, the `log` in Kafka or SQLite, and `mqtt`.

Every source is read as a `dialect` says, into the one frame of `readings`. Nothing here knows of windows or models.
"""
