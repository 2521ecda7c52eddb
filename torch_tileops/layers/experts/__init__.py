"""A mixture of experts. A *slot* is one of the experts that one token has chosen."""
