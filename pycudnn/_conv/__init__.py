"""This is the convolution, with its families of algorithms, their rewrites, and the binding of its calls."""
