"""A module for each family, each with a list called `CASES`."""
