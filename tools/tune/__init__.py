"""The fitting of the cost models."""
