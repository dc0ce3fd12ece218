"""The GPU kernels as torch ops (`torch.ops.ep_plugin`). Each writes into tensors it is given."""
