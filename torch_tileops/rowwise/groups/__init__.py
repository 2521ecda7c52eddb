"""Group norm, and fused functions that hold one. Their rows are groups of an image's channels."""

ROUTES = ("split",)
