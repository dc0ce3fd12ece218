"""`ep-plugin check`: sends known tokens through a transport, and compares every bit."""
