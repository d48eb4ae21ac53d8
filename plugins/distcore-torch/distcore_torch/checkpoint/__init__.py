"""Saving, loading and exporting what the Engine holds."""
