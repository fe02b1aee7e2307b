"""The key service: the process that holds the keys. Nothing here may import torch."""
