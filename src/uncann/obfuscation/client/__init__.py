"""The model's side of the key service. No key is ever read here."""

import torch  # noqa: F401 (under `uncann run`, torch imports the operators: none may be half imported by then)
