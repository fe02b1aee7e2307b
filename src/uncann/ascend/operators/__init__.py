"""The vendor's operators. Importing a module here registers its operators in `torch.ops`."""
