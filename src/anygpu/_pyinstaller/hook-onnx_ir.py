"""It can adapt PyTorch's tensors, save models and display them, and we ask for none of that."""

excludedimports = ["rich", "safetensors", "torch", "tqdm"]
