"""The families that run cuDNN: `graph`, `fixed` and `loop`, and what is known against its engines."""
