"""Expert weights, and the kernels that run on them."""
