"""Programs: what an algorithm launches, as data. And their replay, in C or in Python."""
