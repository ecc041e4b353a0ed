"""Compares sharkrun's speed and quality with those of other engines."""
