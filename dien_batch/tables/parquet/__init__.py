"""Finding a table's files and reading them, or taking a table from memory."""
