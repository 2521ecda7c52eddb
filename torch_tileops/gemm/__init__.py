"""Matrix products on tensor cores."""

ROUTES = ("wmma", "wgmma", "skinny")
