"""`offbeat run`: the shell that joins Intake, Engines and the Learner through topics, and owns all waiting and I/O.

`ingest` feeds the journal, `serving` runs Engines on it, and `learning` hosts the Learner. `run` starts them.
"""
