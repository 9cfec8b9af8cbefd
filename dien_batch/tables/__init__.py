"""Arrow in, arrays out. Training and scoring share all of it, so they cannot drift apart."""
