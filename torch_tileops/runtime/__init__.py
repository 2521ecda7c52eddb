"""What every family of ops stands on: declarations, plans, kernel caches and the launcher."""
