"""Has the families that run cuDNN, which are `graph`, `fixed` and `loop`, and what is known against its engines."""
