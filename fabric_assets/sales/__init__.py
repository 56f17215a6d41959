"""The sales assets: from input files to audited, published tables."""
