"""Small networks of the four usual kinds, each with a batch and its loss."""

import torch
import transformers
from torch import nn

WORDS = 50


def classified(model, batch):
    return model(pixel_values=batch[0], labels=batch[1]).loss


def pictures():
    return torch.randn(4, 3, 32, 32), torch.randint(5, (4,))


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    config = transformers.ResNetConfig(**sizes, num_labels=5)
    return transformers.ResNetForImageClassification(config), pictures(), classified


def vit():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "image_size": 32, "patch_size": 8}
    config = transformers.ViTConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=2, num_labels=5
    )
    return transformers.ViTForImageClassification(config), pictures(), classified


def gpt2():
    sizes = {"vocab_size": WORDS, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
    plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(**sizes, **plain, bos_token_id=0, eos_token_id=0)

    def loss(model, batch):
        return model(input_ids=batch[0], labels=batch[0], use_cache=False).loss

    return transformers.GPT2LMHeadModel(config), (torch.randint(WORDS, (3, 12)),), loss


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 16), nn.Linear(48, WORDS)
        self.lstm = nn.LSTM(16, 24, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, words):
        return self.head(self.lstm(self.words(words))[0])


def lstm():
    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]).transpose(1, 2), batch[1])

    return Recurrent(), tuple(torch.randint(WORDS, (2, 3, 6))), loss


NETWORKS = (resnet, gpt2, vit, lstm)


def train(network, device, *, steps=10, compiled=False, autocast=None):
    """The loss at each step of AdamW."""
    torch.manual_seed(0)
    model, batch, loss_of = network()
    model, batch = model.to(device).train(), [x.to(device) for x in batch]
    optimiser = torch.optim.AdamW(model.parameters(), 2e-3)
    step = optimiser.step
    if compiled:
        model, step = (torch.compile(x, backend="anygpu") for x in (model, step))
    losses = []
    for _ in range(steps):
        optimiser.zero_grad()
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = loss_of(model, batch)
        loss.backward()
        step()
        losses.append(loss.item())
    return losses
