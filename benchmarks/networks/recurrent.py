"""A bidirectional LSTM, as in speech and handwriting recognisers."""

from torch import Tensor, nn


class Lstm(nn.Module):
    def __init__(self, inputs: int = 256, width: int = 512, layers: int = 2) -> None:
        super().__init__()
        self.layers = nn.LSTM(inputs, width, layers, batch_first=True, bidirectional=True)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features)[0]
