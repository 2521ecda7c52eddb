"""Products of 8-bit operands."""
