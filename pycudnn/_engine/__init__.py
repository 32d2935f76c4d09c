"""The engine chooses a program for an operation, binds it to arrays, and runs it. It knows no particular operation."""
