"""Rounds weights to 4 bits with the guidance of a text that the model reads.

samples      the token sequences, from `--calibration` or from `default.txt`
forward      the pass through the model, which rounds each matrix when its inputs are known
correction   the change to a matrix that makes up for the errors of earlier layers

The rounding itself is `weights.gptq`.
"""
