"""# Sampling

These operators work on a language model's logits, on the way to choosing its next token. They are plain PyTorch.
"""
