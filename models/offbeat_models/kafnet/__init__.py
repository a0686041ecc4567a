"""KAFNet: its one definition, in torch, and that definition served on the CPU by ONNX Runtime."""
