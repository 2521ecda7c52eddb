"""Maps and reductions over lists of tensors, in a few launches. `enable` reaches them."""
