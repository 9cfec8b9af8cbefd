"""From the user's tables to encoded samples."""
