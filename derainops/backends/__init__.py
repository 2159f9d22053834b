"""One module for each kind of kernel, and the selection among them.

Each backend module has `get_unavailable_reason()`, why it cannot run on this machine, and
`get_unsupported_reason(device, dtype)`, why it cannot run on such tensors.
"""
