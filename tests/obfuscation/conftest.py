from tests.obfuscation.stores import store  # noqa: F401
