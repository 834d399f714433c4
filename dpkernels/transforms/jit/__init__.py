"""`jit`: tracing a function to a graph of steps, improving that, and replaying it."""
