"""A whole loop in one kernel, where its body allows.

If each element of the carry depends on itself alone, every work-item takes all the steps of its own
elements. Otherwise a small body is run by one work-group, whose members wait for each other between
its fused parts. A new carry goes to one half of a buffer while the old one is read from the other.
"""
