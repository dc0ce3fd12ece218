"""`ep-plugin doctor`: what is installed and usable here, and how to fix what is not.

The command's own process never imports torch or vLLM, so the checks import what they need when they
run, which is in a child.
"""
