"""Scans: the running sums along one dimension."""
