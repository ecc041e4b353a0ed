"""Turns a checkpoint into a bundle. The only importer of torch, iree-turbine and the compiler."""
