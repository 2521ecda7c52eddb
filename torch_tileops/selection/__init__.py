"""Selection: the largest elements of a row, and a token drawn from a row of logits."""

TOPK_ROUTES = ("warp", "row", "xcta")
SAMPLE_ROUTES = ("row", "xcta")
