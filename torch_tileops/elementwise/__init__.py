"""Elementwise ops, each an expression for one kernel."""
