"""Computes the short causal depthwise convolution of language models. See docs/reference/causal.md."""
