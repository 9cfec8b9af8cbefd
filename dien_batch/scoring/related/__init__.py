"""Lists for items, and not for users."""
