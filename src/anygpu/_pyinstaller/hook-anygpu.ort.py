"""`intercept` imports the stand-in for DirectML by name."""

hiddenimports = ["anygpu.ort.standin"]
