"""The vendor's operators. Importing a module here registers its operators in `torch.ops`."""

import torch  # noqa: F401 (under `uncann run`, torch imports the operators: none may be half imported by then)
