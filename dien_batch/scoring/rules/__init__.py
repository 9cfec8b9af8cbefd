"""The tables that a marketer's rules read."""
