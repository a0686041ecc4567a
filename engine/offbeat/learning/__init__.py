"""The Learner, which alone owns learned state, and its parts. None does I/O or reads a clock."""
