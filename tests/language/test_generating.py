"""Sampling, batches, stops, and the reuse of a cache."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
import tokenizers

import anygpu
from anygpu.language import cache
from anygpu.language.generation import Generation
from anygpu.runtime.submission import Submission
from anygpu.session.queued import Queued, Widened
from tests.language import folders
from tests.language.test_architectures import PROMPT, reference_logits

KINDS = ["llama", "qwen3.5", "gemma2"]  # with caches, with states, and with windows


@pytest.fixture
def fed(monkeypatch):
    """How many tokens each run that was waited for has read."""
    lengths, run = [], cache.KeyValueCache._run

    def counted(held, tokens, coming):
        lengths.append(tokens.shape[1])
        return run(held, tokens, coming)

    monkeypatch.setattr(cache.KeyValueCache, "_run", counted)
    return lengths


def afresh(model, prompt, **settings):
    model._idle.clear()
    return model.generate(prompt, **settings)


def distribution(logits, tokens, temperature=1, top_k=0, top_p=1, repetition_penalty=1):
    """By transformers' own processors, in its order."""
    import torch
    import transformers

    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(float(repetition_penalty)),
        transformers.TemperatureLogitsWarper(float(temperature)),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
    ]
    scores = transformers.LogitsProcessorList(steps)(
        torch.tensor([tokens]), torch.tensor(logits)[None]
    )
    return scores.double().softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "top_k": 0},
        {"temperature": 1.5, "top_k": 12},
        {"top_p": 0.4, "top_k": 0},
        {"temperature": 0.8, "top_k": 30, "top_p": 0.7, "repetition_penalty": 0.4},
    ],
    ids=str,
)
def test_sampled_tokens_follow_the_reference_distribution(llama, settings):
    prompt = PROMPT[:2]
    expected = distribution(reference_logits(folders.tiny("llama"), prompt)[-1], prompt, **settings)
    replies = llama.generate([prompt] * 960, max_tokens=1, seed=0, **settings)
    counts = np.bincount([(x.tokens or [folders.END])[0] for x in replies], minlength=len(expected))
    assert not counts[expected == 0].any()
    is_rare = expected * len(replies) < 5
    cells = [[*x[~is_rare], x[is_rare].sum()] for x in (counts, expected * len(replies))]
    cells = np.array(cells)[:, np.array(cells[1]) > 0]
    assert scipy.stats.chisquare(*cells).pvalue > 1e-3


def test_the_penalty_counts_generated_tokens_too(llama):
    tokens = llama.generate(PROMPT, max_tokens=25, repetition_penalty=3).tokens
    logits, whole = reference_logits(folders.tiny("llama"), PROMPT + tokens), PROMPT + tokens
    for at in range(len(PROMPT), len(whole)):
        assert whole[at] == distribution(logits[at - 1], whole[:at], repetition_penalty=3).argmax()


def test_a_seed_repeats_its_draws_and_no_others(llama):
    replies = [llama.generate(PROMPT, max_tokens=9, temperature=1, seed=x) for x in (3, 3, 4, None)]
    assert replies[0] == replies[1] and len({x.text for x in replies}) == 3
    greedy = llama.generate(PROMPT, max_tokens=9)
    for settings in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"temperature": 1e-6}):
        assert llama.generate(PROMPT, max_tokens=9, **settings) == greedy


@pytest.mark.parametrize("name", KINDS)
def test_a_batch_gives_what_each_prompt_gives_alone(load, name):
    model, prompts = load(name), [PROMPT, [7], PROMPT[3:9], list(range(50, 90)), "Hello"]
    replies = model.generate(prompts, max_tokens=12)
    assert replies == [afresh(model, prompt, max_tokens=12) for prompt in prompts]


@pytest.mark.parametrize("name", KINDS)
def test_a_long_prompt_goes_in_pieces(load, name, fed, monkeypatch):
    model, prompt = load(name), list(range(10, 110))
    expected = afresh(model, prompt, max_tokens=6)
    monkeypatch.setattr(cache, "PIECE", 16)
    fed.clear()
    assert afresh(model, prompt, max_tokens=6) == expected
    assert max(fed) == 16 and sum(fed) == len(prompt)


@pytest.mark.parametrize("name", KINDS)
def test_a_chat_reads_only_what_is_new(load, name, fed):
    chat, most = (model := load(name)).chat("Be brief.", max_tokens=5), 0
    for turn in range(6):
        fed.clear()
        answer, read = "".join(chat.send(f"Turn {turn}")), sum(fed)
        assert answer == afresh(model, chat.messages[:-1], max_tokens=5).text
        most = max(most, read) if turn else 0
    assert most < 60 and sum(fed) > 200
    assert [x["role"] for x in chat.messages] == ["system", *["user", "assistant"] * 6]


def test_prompts_share_their_common_start(llama, fed):
    afresh(llama, start := list(range(100, 160)), max_tokens=3)
    fed.clear()
    reply = llama.generate(prompt := [*start[:50], 7, 8, 9], max_tokens=6)
    assert fed == [3]
    assert reply == afresh(llama, prompt, max_tokens=6)


def test_a_cache_grows_while_it_generates(llama, monkeypatch):
    expected = afresh(llama, PROMPT, max_tokens=60)
    monkeypatch.setattr("anygpu.session.caches._SPARE_ENTRIES", 3)
    assert afresh(llama, PROMPT, max_tokens=60) == expected


def test_a_step_is_submitted_before_the_last_is_read(llama, monkeypatch):
    events, start, wait = [], Submission.start, Queued.wait
    monkeypatch.setattr(Submission, "start", lambda *x: events.append("s") or start(*x))
    monkeypatch.setattr(Queued, "wait", lambda x: events.append("w") or wait(x))
    afresh(llama, PROMPT, max_tokens=4)
    assert "".join(events).endswith("ss" + "ssw" * 3 + "w")


@pytest.mark.parametrize("name", KINDS)
def test_a_step_that_fails_is_repeated(load, name, monkeypatch):
    settings = {"max_tokens": 9, "temperature": 1, "seed": 5, "repetition_penalty": 1.3}
    expected, waits, wait = afresh(load(name), PROMPT, **settings), iter(range(99)), Queued.wait

    def overflowing(queued):
        wait(queued)
        if next(waits) == 4:
            raise Widened

    monkeypatch.setattr(Queued, "wait", overflowing)
    assert afresh(load(name), PROMPT, **settings) == expected


@pytest.mark.parametrize("name", KINDS)
def test_an_interrupted_turn_is_kept_and_spoils_nothing(load, name, monkeypatch):
    chat, sample = (model := load(name)).chat(max_tokens=12), Generation._sample
    steps, shown = iter(range(99)), ""

    def interrupted(*arguments):
        if next(steps) == 7:
            raise KeyboardInterrupt
        return sample(*arguments)

    monkeypatch.setattr(Generation, "_sample", interrupted)
    with pytest.raises(KeyboardInterrupt):
        for piece in chat.send("One"):
            shown += piece
    assert shown and chat.messages[-1] == {"role": "assistant", "content": shown}
    next(chat.send("Two"))  # and never finished
    assert "".join(chat.send("Three")) == afresh(model, chat.messages[:-1], max_tokens=12).text


def test_cancelling(llama):
    cancel, pieces = threading.Event(), []
    with pytest.raises(anygpu.CancelledError):
        for piece in llama.stream(PROMPT, max_tokens=200, cancel=cancel):
            pieces.append(piece)
            cancel.set()
    assert len(pieces) == 1
    assert llama.generate(PROMPT, max_tokens=20).text.startswith(pieces[0])


def test_streamed_text_is_the_decoded_tokens_and_stops_where_it_is_told(llama):
    tokenizer = tokenizers.Tokenizer.from_file(str(folders.tiny("llama") / "tokenizer.json"))
    reply = llama.generate("Grüße, 世界", max_tokens=40)
    assert "".join(llama.stream("Grüße, 世界", max_tokens=40)) == reply.text
    assert (reply.text, reply.finish_reason) == (tokenizer.decode(reply.tokens), "length")
    for at in (0, 7, 20):
        stop = reply.text[at : at + 3]
        stopped = llama.generate("Grüße, 世界", max_tokens=40, stop=["never", stop])
        assert (stopped.text, stopped.finish_reason) == (reply.text.partition(stop)[0], "stop")
    almost = reply.text[-2:] + "?"
    assert "".join(llama.stream("Grüße, 世界", max_tokens=40, stop=almost)) == reply.text


def test_characters_come_whole(llama):
    tokenizer, text = llama._tokenizer, "नमस्ते 🌍 世界"
    transcript = tokenizer.transcript([])
    pieces = [*map(transcript.add, tokenizer.encode(text)), transcript.finish()]
    assert "".join(pieces) == text and "" in pieces[:-1]


def test_threads_share_a_model(llama):
    prompts = [PROMPT[at:] for at in range(4)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda x: llama.generate(x, max_tokens=15), prompts))
    assert replies == [afresh(llama, prompt, max_tokens=15) for prompt in prompts]


def test_a_full_context(llama):
    reply = llama.generate([7] * 509)
    assert (len(reply.tokens), reply.finish_reason) == (3, "length")
    assert llama.generate(PROMPT, max_tokens=0) == anygpu.Reply("", [], "length")
    with pytest.raises(anygpu.InputError, match=r"context is full: .* 512 tokens, .* takes 512"):
        llama.generate([7] * 512)
    with pytest.raises(anygpu.InputError, match="context is full"):
        (chat := llama.chat()).send("§" * 600)
    assert chat.messages == []


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "no tokens"),
        ([320], {}, "token 320 is not among"),
        ([-1], {}, "token -1 is not among"),
        (None, {}, "a prompt is"),
        (b"text", {}, "a prompt is"),
        ([1.5], {}, "a prompt is"),
        ("\ud800", {}, "surrogate"),
        ([{"content": "no role"}], {}, "`role`"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"top_p": float("nan")}, "top_p must be a number from 0 to 1"),
        ("a", {"top_k": 2.5}, "top_k must be an integer"),
        ("a", {"max_tokens": -1}, "max_tokens must be"),
        ("a", {"seed": "x"}, "seed must be"),
        ("a", {"stop": [""]}, "stop is"),
        ("a", {"cancel": True}, "threading.Event"),
        ("a", {"max_new_tokens": 3}, "no setting 'max_new_tokens'; they are max_tokens"),
    ],
)
def test_bad_requests_are_named(llama, prompt, settings, message):
    for call in (llama.generate, llama.stream):
        with pytest.raises(anygpu.InputError, match=message):
            call(prompt, **settings)
