"""`ep-plugin report`: every check and benchmark of this machine, in one file that can be shared.

The command's own process never imports torch, so no driver or library can crash or hang it.
"""
