"""A chat in the terminal: `python examples/chat.py FOLDER`."""

import sys

import anygpu

chat = anygpu.LanguageModel(sys.argv[1]).chat(system="You are a helpful assistant.")
for line in sys.stdin:
    for piece in chat.send(line.strip()):
        print(piece, end="", flush=True)
    print()
