"""The families `graph`, `fixed` and `loop` run cuDNN. This package also lists its engines' known faults."""
