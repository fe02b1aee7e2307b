"""# Optimisers

These operators make one step for one parameter, in place. They are plain PyTorch, in float32, and round once.
"""
