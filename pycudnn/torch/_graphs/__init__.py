"""Passes over the graphs that Dynamo captures, and the analyses that they rest on.

`calls` says what a node computes, however the program spelled it, and `memory` which results share memory and what
writes to it. `tidying` takes out what would hide a pattern. `convolutions` and `epilogues` find the patterns.
`norms` and `upsampling` are whole passes, which `fuse` and the backend of torch.compile share.

A pass reads sizes and strides only as the example had them, so it adds no guard. What it puts into a graph must
therefore also be right for a residual that broadcasts or lies otherwise in memory.
"""
