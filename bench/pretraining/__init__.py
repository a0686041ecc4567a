"""What bench/pretrain.py learns from: real feeds and simulated ones, each seen under many settings."""
