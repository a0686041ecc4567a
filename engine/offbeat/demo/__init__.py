"""`offbeat demo`: the whole engine, a feed and a live table, with no broker."""
