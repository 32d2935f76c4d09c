"""This is the short causal depthwise convolution of language models. See docs/guide/causal.md."""
