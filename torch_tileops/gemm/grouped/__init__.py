"""Products that are cut into groups of any lengths, which only the GPU knows."""
