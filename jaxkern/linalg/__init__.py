"""Linear algebra on kernel matrices, in blocks."""
