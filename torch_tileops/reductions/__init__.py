"""Reductions: one set of kernels, parameterised by the traits in `traits`."""

ROUTES = ("row", "xcta", "column")
