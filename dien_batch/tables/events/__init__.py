"""Turns a log of events into each user's history, in time order."""
