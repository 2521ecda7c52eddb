"""Copies, casts and transposes."""
