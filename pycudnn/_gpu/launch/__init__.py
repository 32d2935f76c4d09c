"""A program is what an algorithm launches, as data. It is replayed in C or in Python."""
