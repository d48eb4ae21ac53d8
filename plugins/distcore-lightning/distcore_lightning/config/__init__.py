"""Presets, and the translation of a plan into Lightning's keywords. Nothing here imports a framework."""
