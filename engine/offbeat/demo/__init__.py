"""Feeds to try Offbeat on, one real and one simulated, and the commands that play them. Only `cli` imports this."""
