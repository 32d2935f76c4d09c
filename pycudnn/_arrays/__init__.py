"""Reads the arrays of other libraries, and allocates results in them."""
