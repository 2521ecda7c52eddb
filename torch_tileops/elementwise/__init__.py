"""Elementwise ops, each an expression for one kernel."""

ROUTES = ("transpose", "aligned", "peeled", "gathered", "strided")
