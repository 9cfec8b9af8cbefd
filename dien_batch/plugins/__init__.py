"""Bridges to other frameworks. Each needs an extra, and the core imports none of them."""
