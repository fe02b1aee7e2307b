"""The method "gptq": weights that are chosen for what their layer makes of some text."""
