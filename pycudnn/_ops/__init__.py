"""Operations: what the search and the call path know of a computation."""
