"""What every GPU has that the kernels run on, and when the rest came. Planners import this too."""

WARP = 32
MAX_THREADS = 1024
"""Of a CTA."""
MAX_CLUSTER = 16
"""CTAs, on any architecture. `Gpu.max_cluster` is a particular one's limit."""
VECTOR_BYTES = 16
"""The widest access that all of them have, and the alignment that TMA and `cp.async` need."""
TABLE_WORDS = 496
"""Of 64 bits, in a `Table`. That leaves 128 of the 4,096 bytes for a kernel's parameters."""

FP8_ARCH, CLUSTER_ARCH, WIDE_ACCESS_ARCH = 89, 90, 100
"""The first with fp8 conversions; with clusters and dependent launches; with 256-bit accesses."""
