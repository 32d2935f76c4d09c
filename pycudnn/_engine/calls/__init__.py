"""Takes a call from its arrays to a launch.

The first call with some arrays' forms *binds*: it works out the operation, checks the arrays against its operands,
has the search choose a program, and keeps the result as a `Call`. Later ones are a dictionary look-up and a replay.
"""
