"""Our own dispatch and combine, over memory that the GPUs of one host map."""
