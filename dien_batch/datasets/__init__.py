"""Tables to try the product on: generated ones, and public data sets that users bring."""
