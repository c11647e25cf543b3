"""Small models from text."""

import onnx.parser


def parse(text, opset=21):
    opsets = f'"": {opset}, "own": 1, "ai.onnx.ml": 3, "com.microsoft": 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {text}")


def function(name, body):
    """One of the domain `own`, from `a` to `b`."""
    return f'<domain: "own", opset_import: ["": 21, "own": 1]> {name} (a) => (b) {{ {body} }}\n'
