"""Alert rules: which notices people are sent, and when.

`states` is the table of an alert's states. A `watch` drives it for one rule and one entity, from the readings that it
keeps in a `series`. The `tracker` has all of an Engine's watches, and `messages` turns alerts into what is published.
"""
