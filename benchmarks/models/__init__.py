"""Whole Hugging Face models, with every way in beside eager, Liger and `torch.compile`."""
