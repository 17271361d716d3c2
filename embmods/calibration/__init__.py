"""Calibration: the module, the fit of its default rule, and the reliability plot."""
