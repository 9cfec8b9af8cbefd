"""The data that business rules read: what is in stock, caps, boosts and excluded pairs."""
