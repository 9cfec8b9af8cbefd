"""The Beam job: read, shuffle by user, score, publish."""
