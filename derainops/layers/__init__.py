"""The drop-in `nn.Module`s."""
