"""The network of Zhou et al., "Deep Interest Evolution Network" (AAAI 2019, arXiv:1809.03672)."""
