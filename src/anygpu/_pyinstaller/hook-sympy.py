"""`onnx_ir` imports it for arithmetic, and it can also plot, print to notebooks and test itself."""

excludedimports = [
    "Cython",
    "IPython",
    "_pytest",
    "aesara",
    "hypothesis",
    "lxml",
    "matplotlib",
    "pyglet",
    "pymc",
    "pytest",
    "scipy",
    "setuptools",
    "theano",
]
