"""Wire formats. Each has a `parse` that gives one record's rows, or raises Unreadable."""
