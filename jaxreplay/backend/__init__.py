"""Array operations written for XLA's compilers. No other package knows their habits."""
