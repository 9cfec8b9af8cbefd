"""A log of events as each user's history, in time order."""
