"""Llama shapes with random 4-bit weights: as onnxruntime-genai's folders, and the same as GGUF."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import onnx
import tokenizers
from onnx import TensorProto, helper

from benchmarks.models import Array

CONTEXT, _BLOCK = 8192, 32
_MICROSOFT = {"MatMulNBits", "GroupQueryAttention", "SkipSimplifiedLayerNormalization", "QMoE"}


@dataclass(frozen=True)
class Shape:
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    vocabulary: int
    experts: int = 0
    chosen: int = 0

    @property
    def depth(self) -> int:
        return self.width // self.heads

    def cache_bytes(self, tokens: int) -> int:
        return 2 * self.layers * self.key_heads * self.depth * tokens * 2


SHAPES = {
    "1b": Shape(2048, 8192, 16, 32, 8, 128256),
    "8b": Shape(4096, 14336, 32, 32, 8, 128256),
    "3b-experts": Shape(1536, 512, 32, 24, 8, 49152, experts=40, chosen=8),
    "tiny": Shape(128, 256, 2, 4, 2, 512),
    "tiny-experts": Shape(128, 64, 2, 4, 2, 512, experts=4, chosen=2),
}


class _Writer:
    """Each weight goes to both files at once."""

    def __init__(self, shape: Shape, folder: Path, data: Any) -> None:
        self.shape, self._data, self._random = shape, data, np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.peer = peer = gguf.GGUFWriter(folder / "model.gguf", "llama")
        peer.add_context_length(CONTEXT)
        peer.add_embedding_length(shape.width)
        peer.add_block_count(shape.layers)
        peer.add_feed_forward_length(shape.hidden)
        peer.add_head_count(shape.heads)
        peer.add_head_count_kv(shape.key_heads)
        peer.add_layer_norm_rms_eps(1e-5)
        peer.add_vocab_size(shape.vocabulary)
        peer.add_tokenizer_model("none")
        if shape.experts:
            peer.add_expert_count(shape.experts)
            peer.add_expert_used_count(shape.chosen)

    def constant(self, elements: Any) -> str:
        array = np.asarray(elements)
        tensor = TensorProto(name=f"constant{len(self.weights)}", dims=array.shape)
        tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        if array.nbytes < 1024:
            tensor.raw_data = array.tobytes()
        else:
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": "model.data", "offset": self._data.tell(), "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=f"{value}")
            array.tofile(self._data)
        self.weights.append(tensor)
        return tensor.name

    def node(self, kind: str, *inputs: str, outputs: Any = None, **attributes: Any) -> str:
        outputs = outputs or [f"value{len(self.nodes)}"]
        domain = "com.microsoft" if kind in _MICROSOFT else ""
        self.nodes.append(helper.make_node(kind, inputs, outputs, domain=domain, **attributes))
        return str(outputs[0])

    def quantised(self, name: str, *shape: int) -> tuple[Array, Array]:
        """Codes and scales, with which a product keeps its input's size."""
        blocks = (*shape[:-1], shape[-1] // _BLOCK)
        codes = self._random.bit_generator.random_raw(2 * np.prod(blocks)).view(np.uint8)
        signs = self._random.integers(0, 2, (*blocks, 1), np.int8) * np.float16(2) - np.float16(1)
        codes, scales = codes.reshape(*blocks, -1), signs * np.float16(0.15 / shape[-1] ** 0.5)
        both = np.concatenate([scales.view(np.uint8), codes], -1).reshape(*shape[:-1], -1)
        self.peer.add_tensor(f"{name}.weight", both, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
        return codes, scales[..., 0]

    def linear(self, x: str, name: str, columns: int, depth: int, outputs: Any = None) -> str:
        weights = map(self.constant, self.quantised(name, columns, depth))
        sizes = {"N": columns, "K": depth, "bits": 4, "block_size": _BLOCK}
        return self.node("MatMulNBits", x, *weights, outputs=outputs, **sizes)

    def norm(self, name: str, x: str, skip: str | None) -> tuple[str, str]:
        """The result, and the residual stream."""
        self.peer.add_tensor(f"{name}.weight", np.ones(self.shape.width, np.float32))
        gain = self.constant(np.ones(self.shape.width, np.float16))
        if skip is None:
            return self.node("SimplifiedLayerNormalization", x, gain, epsilon=1e-5, axis=-1), x
        outputs = [name, "", "", f"{name}.sum"]
        self.node("SkipSimplifiedLayerNormalization", x, skip, gain, outputs=outputs, epsilon=1e-5)
        return outputs[0], outputs[-1]

    def dense(self, x: str, name: str) -> str:
        width, hidden = self.shape.width, self.shape.hidden
        gate, up = (self.linear(x, f"{name}_{part}", hidden, width) for part in ("gate", "up"))
        y = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.linear(y, f"{name}_down", width, hidden)

    def experts(self, x: str, name: str) -> str:
        width, hidden, count = self.shape.width, self.shape.hidden, self.shape.experts
        router = self._random.standard_normal((count, width), np.float32) / width**0.5
        self.peer.add_tensor(f"{name}_gate_inp.weight", router.astype(np.float32))
        scores = self.node("MatMul", x, self.constant(router.T.astype(np.float16, order="C")))
        gate, up = (
            self.quantised(f"{name}_{y}_exps", count, hidden, width) for y in ("gate", "up")
        )
        first = [
            np.stack(pair, 2).reshape(count, 2 * hidden, -1) for pair in zip(gate, up, strict=True)
        ]
        second = [
            y.reshape(count, width, -1)
            for y in self.quantised(f"{name}_down_exps", count, width, hidden)
        ]
        return self.node(
            "QMoE",
            *(x, self.node("Reshape", scores, self.constant([-1, count]))),
            *(*map(self.constant, first), "", *map(self.constant, second)),
            activation_type="swiglu",
            block_size=_BLOCK,
            k=self.shape.chosen,
            normalize_routing_weights=1,
            swiglu_fusion=1,
        )

    def graph(self) -> onnx.GraphProto:
        shape, node, constant = self.shape, self.node, self.constant
        self.quantised("token_embd", shape.vocabulary, shape.width)
        words = self._random.standard_normal((997, shape.width)).astype(np.float16)
        x, skip = (
            node(
                "Gather", constant(np.resize(words, (shape.vocabulary, shape.width))), "input_ids"
            ),
            None,
        )
        lengths = node("ReduceSum", "attention_mask", constant([1]), keepdims=0)
        total = node("Gather", node("Shape", "attention_mask"), constant(1))
        ends = [
            node("Cast", y, to=TensorProto.INT32)
            for y in (node("Sub", lengths, constant([1])), total)
        ]
        angles = np.arange(CONTEXT)[:, None] * 1e4 ** -(np.arange(0, shape.depth, 2) / shape.depth)
        tables = [constant(function(angles).astype(np.float16)) for function in (np.cos, np.sin)]

        def declared(name: str, *sizes: int | str, dtype: int = TensorProto.FLOAT16) -> Any:
            return helper.make_tensor_value_info(name, dtype, ["batch_size", *sizes])

        inputs = [
            declared("input_ids", "sequence_length", dtype=TensorProto.INT64),
            declared("attention_mask", "total_sequence_length", dtype=TensorProto.INT64),
        ]
        outputs = [declared("logits", "sequence_length", shape.vocabulary)]
        heads = {"q": shape.heads, "k": shape.key_heads, "v": shape.key_heads}
        for layer in range(shape.layers):
            name = f"blk.{layer}"
            y, x = self.norm(f"{name}.attn_norm", x, skip)
            qkv = [
                self.linear(y, f"{name}.attn_{k}", n * shape.depth, shape.width)
                for k, n in heads.items()
            ]
            pasts, presents = (
                [f"{time}.{layer}.{part}" for part in ("key", "value")]
                for time in ("past_key_values", "present")
            )
            inputs += [
                declared(k, shape.key_heads, "past_sequence_length", shape.depth) for k in pasts
            ]
            outputs += [
                declared(k, shape.key_heads, "total_sequence_length", shape.depth) for k in presents
            ]
            y = node(
                "GroupQueryAttention",
                *(*qkv, *pasts, *ends, *tables),
                outputs=[f"{name}.attention", *presents],
                num_heads=shape.heads,
                kv_num_heads=shape.key_heads,
                do_rotary=1,
            )
            y = self.linear(y, f"{name}.attn_output", shape.width, shape.width)
            y, x = self.norm(f"{name}.ffn_norm", x, y)
            skip = (self.experts if shape.experts else self.dense)(y, f"{name}.ffn")
        y, _ = self.norm("output_norm", x, skip)
        self.linear(y, "output", shape.vocabulary, shape.width, ["logits"])
        return helper.make_graph(self.nodes, "llama", inputs, outputs, self.weights)


def write(shape: Shape, folder: Path) -> None:
    """genai_config.json comes last, and so shows that the folder is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.data").open("wb") as data:
        graph = (writer := _Writer(shape, folder, data)).graph()
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "model.onnx")
    writer.peer.write_header_to_file()
    writer.peer.write_kv_data_to_file()
    writer.peer.write_tensors_to_file()
    writer.peer.close()
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(shape.vocabulary)}, "w0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    decoder = {"filename": "model.onnx", "num_hidden_layers": shape.layers}
    decoder |= {"num_key_value_heads": shape.key_heads, "head_size": shape.depth}
    model = {"type": "llama", "context_length": CONTEXT, "vocab_size": shape.vocabulary}
    model |= {"eos_token_id": shape.vocabulary - 1, "decoder": decoder}
    config = {"model": model, "search": {"past_present_share_buffer": True}}
    (folder / "genai_config.json").write_text(json.dumps(config))
