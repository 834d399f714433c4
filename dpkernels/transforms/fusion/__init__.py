"""The fusing compiler: an array is a function of its indices until something forces it into memory.

`planning` gathers tasks into groups, `nests` gives each group its loops, `writing` turns those into
a kernel's source, and `launching` spreads that over a device.
"""
