"""`offbeat init` and `offbeat check`: from a sample of a feed to settings, and from settings to what they read."""
