"""SymPy imports it, and it too can plot and test itself."""

excludedimports = ["matplotlib", "mpl_toolkits", "py", "pylab", "pytest"]
