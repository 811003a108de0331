"""The window kernel: machine code that decodes windows of JPEG tiles, bit for bit as libjpeg-turbo does.

A tile's segments are independent of each other, so the kernel decodes several at once, and only those under a window.
It also takes the means of which downsampled views are made.

`call` and `loading` are all that a reader imports. `build` compiles the other modules, in a process of its own.
"""
