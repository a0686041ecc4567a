"""What paper.py needs to repeat the papers' experiments. None of it serves."""
