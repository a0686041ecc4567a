"""KAFNet: its definition in torch, and the same folded into compiled loops for the CPU."""
