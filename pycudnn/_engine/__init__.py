"""The engine, which knows no operation: it chooses a program for one, binds it to arrays, and runs it."""
