"""Finds a table's files and reads them, or takes a table from memory."""
