"""The layers and models that are measured, the results, and the writers of generated files."""
