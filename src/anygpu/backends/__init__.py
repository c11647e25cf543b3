"""Graphics APIs behind one small interface, and the shader compiler that serves them."""
