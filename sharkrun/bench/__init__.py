"""Times a bundle, and sets the times against what its device could do at best."""
