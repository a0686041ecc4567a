"""The parts of chaos.py: what is sent, what is done to the workers, and how the outcome is checked."""
