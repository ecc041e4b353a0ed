"""Turns pictures into what a vision tower takes. It needs neither torch nor a device.

parts       finds the pictures in a chat's messages
decoding    checks a picture against the limits, and decodes it with Pillow
processors  each family's way of resizing a picture, cutting it up and marking it in the prompt
prompts     puts those together: from a rendered chat to its tokens and images
patches     lays an image out as the tower's arguments
"""
