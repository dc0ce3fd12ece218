"""The multi-node RDMA transport, on AMD's MORI."""
