"""The vendor's interfaces."""
