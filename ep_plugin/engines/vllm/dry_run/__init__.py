"""Takes a server's command as far as vLLM gets with no weights and no other rank, for `doctor`.

It replaces parts of vLLM while it runs, so it is for a process that serves nothing.
"""
