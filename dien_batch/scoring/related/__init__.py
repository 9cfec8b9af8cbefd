"""Related items: a list for each item, as on a product page, and not for each user."""
