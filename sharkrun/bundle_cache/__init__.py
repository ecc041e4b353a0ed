"""The bundles that `--model` and `Engine.load` export on first use, in the user's cache folder."""
