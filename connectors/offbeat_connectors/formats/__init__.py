"""Wire formats. Each has a `parse` that gives one record's rows, or raises Unreadable. None does I/O.

To add one, name it in `dialect.Format` and in `decoding._PARSERS`.
"""
