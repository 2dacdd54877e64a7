"""The parser of answers, in every syntax, however the tokens fall."""

import json
import random
import re
from types import SimpleNamespace

import pytest

from chiasm.router.reader import AnswerReader, TextReader, Thought
from chiasm.router.replies import CallFragment
from chiasm_engine.protocol import syntax
from chiasm_engine.protocol.conversation import Tool, ToolCall

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "number"},
    "maybe": {"type": ["string", "null"]},
    "deep": {"type": "array"},
}
TOOLS = [Tool("a", parameters={"properties": PROPERTIES})]
STYLES = {
    "json": (syntax.HERMES_CALLS, syntax.QWEN_THINKING),
    "xml": (syntax.QWEN_XML_CALLS, syntax.QWEN_THINKING),
    "gemma": (syntax.GEMMA_CALLS, syntax.GEMMA_THINKING),
}
# Each spells a marker, a tag or the stop string, wholly or in part.
WORDS = ["é", "你", "🙂", " ", "\n", '"', "\\", "}", ",", "None", "12", "<", "</param", "END"]
WORDS += ["<think>", "</think>", "<channel|>", "<tool_call>", "</tool_call>", '<|"|>']


def token(marker):
    return f"\0{marker}\0"


def gemma_value(value):
    if isinstance(value, str):
        return token('<|"|>') + value + token('<|"|>')
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return json.dumps(value)


def written_call(form, arguments, name="a"):
    calls = STYLES[form][0]
    if form == "json":
        body = f"\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n"
    elif form == "xml":
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        fields = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
        body = f"\n<function={name}>\n{fields}</function>\n"
    else:
        body = f"call:{name}{gemma_value(arguments)}"
    return token(calls.start) + body + token(calls.end)


def read(form, written, chance=None, stop=()):
    """Cuts the bytes between the markers into tokens at random, or else into single bytes."""
    calls, thinking = STYLES[form]
    markers = [*calls.markers, thinking.start, thinking.end]
    vocabulary, ids = [marker.encode() for marker in markers], []
    for index, piece in enumerate(written.split("\0")):
        ids += [markers.index(piece)] if index % 2 else []
        data = b"" if index % 2 else piece.encode()
        while data:
            size = chance.choice([1, 2, 3, 7, 40]) if chance else 1
            ids.append(len(vocabulary))
            vocabulary.append(data[:size])
            data = data[size:]
    marker_ids = {marker: index for index, marker in enumerate(markers)}
    tokenizer = SimpleNamespace(marker_ids=marker_ids, answer_bytes=vocabulary.__getitem__)
    reader, events = AnswerReader(tokenizer, calls, TOOLS, stop, thinking, False), []
    for count, token_id in enumerate(ids, 1):
        events += reader.push(token_id, last=count == len(ids))
        if reader.text.stop_string:
            break
    return summed(events)


def summed(events):
    streamed = {}
    for fragment in (event for event in events if isinstance(event, CallFragment)):
        assert bool(fragment.id) == bool(fragment.name) == (fragment.index not in streamed)
        streamed[fragment.index] = streamed.get(fragment.index, "") + fragment.arguments
    return SimpleNamespace(
        reasoning="".join(event.text for event in events if isinstance(event, Thought)),
        text="".join(event for event in events if isinstance(event, str)),
        calls=[event.arguments for event in events if isinstance(event, ToolCall)],
        streamed=list(streamed.values()),
    )


def random_answer(form, chance):
    def words(among=WORDS):
        return "".join(chance.choices(among, k=chance.randrange(8)))

    def arguments():
        deep = [{"k": words(), "l": [True, None]}, [], {}]
        values = {"s": words(), "n": -1.5e-9, "maybe": chance.choice([None, "no" + words()])}
        fields = list((values | {"deep": deep}).items())
        return dict(chance.sample(fields, chance.randrange(5)))

    calls, thinking = STYLES[form]
    reasoning, text = words() + ".", "So" + words([w for w in WORDS if w != "END"]) + "."
    made = [arguments() for _ in range(chance.randrange(3))]
    written = token(thinking.start) + thinking.label + reasoning + "\n" + token(thinking.end)
    written += thinking.gap + text + "".join(calls.separator + written_call(form, a) for a in made)
    return written, (reasoning, text, made)


@pytest.mark.parametrize("form", STYLES)
def test_any_split_gives_what_the_model_meant(form):
    for seed in range(150):
        chance = random.Random(seed)
        written, meant = random_answer(form, chance)
        got = read(form, written, chance, stop=["END"])
        assert (got.reasoning, got.text, list(map(json.loads, got.calls))) == meant, seed
        assert got.streamed == got.calls


@pytest.mark.parametrize("form", STYLES)
def test_any_split_of_a_damaged_answer_gives_one_result(form):
    for seed in range(300):
        chance = random.Random(seed)
        units = re.findall("\0.*?\0|.", random_answer(form, chance)[0], re.DOTALL)
        for _ in range(chance.randrange(4)):
            units[chance.randrange(len(units))] = chance.choice([*units, *WORDS, ""])
        written = "".join(units[: chance.randrange(1, 2 * len(units))])
        expected = read(form, written, stop=["END", "\n\n"])
        assert read(form, written, chance, stop=["END", "\n\n"]) == expected, seed
        for arguments in expected.calls:
            assert isinstance(json.loads(arguments), dict)
        json.dumps(vars(expected), ensure_ascii=False).encode()  # no stand-in is left


@pytest.mark.parametrize("form", STYLES)
def test_a_call_that_is_cut_off_or_unknown_stays_text(form):
    whole = written_call(form, {"s": "é b", "deep": [1]})
    units = re.findall("\0.*?\0|.", whole, re.DOTALL)
    cut = ["".join(units[:count]) for count in range(1, len(units))]
    for written in (*cut, written_call(form, {}, name="b")):
        got = read(form, "Hm \n" + written)
        assert (got.text, got.calls) == ("Hm \n" + written.replace("\0", ""), [])


@pytest.mark.parametrize("form", STYLES)
@pytest.mark.parametrize("key", ["s", "maybe"])
def test_a_string_streams_before_it_ends(form, key):
    written = written_call(form, {key: "nothing but text§"}).partition("§")[0]
    assert read(form, written).streamed == [f'{{"{key}": "nothing but text']


@pytest.mark.parametrize("declared", [{"type": "string"}, {}])
def test_digits_from_a_long_enum_of_strings_stay_a_string(declared):
    postcodes = declared | {"enum": [str(code) for code in range(10_000, 15_000)]}
    tool = Tool("a", parameters={"properties": {"s": postcodes}})
    written = written_call("xml", {"s": "10115"}).replace("\0", "")
    events = TextReader(syntax.QWEN_XML_CALLS, [tool], ()).push(written, last=True)
    assert summed(events).calls == ['{"s": "10115"}']


def test_a_stop_string_fires_only_in_the_answers_own_text():
    thought = token("<think>") + "END" + token("</think>")
    written = f"{thought}A\n{written_call('xml', {'s': 'END'})} b END c"
    got = read("xml", written, stop=["END"])
    assert (got.reasoning, got.text, got.calls) == ("END", "A b", ['{"s": "END"}'])


@pytest.mark.parametrize("form", STYLES)
def test_a_call_ends_a_thought_that_was_left_open(form):
    thinking = STYLES[form][1]
    got = read(form, f"{token(thinking.start)}{thinking.label}Look.\n{written_call(form, {})}")
    assert (got.reasoning, got.text, got.calls) == ("Look.", "", ["{}"])


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


READ = '{"s": "</tool_call>", "n": 1.10}'
ONE, NO_OBJECT = f'{{"name": "a", "arguments": {READ}}}', '{"name": "a", "arguments": "x"}'
BROKEN = '{"name": "a", "arguments": {oops}}'


@pytest.mark.parametrize(
    ("written", "text", "calls"),
    [
        ("1 < 2 <tool \n", "1 < 2 <tool \n", []),
        (f"Sure.\n{tagged(ONE)}\n{tagged(ONE)}\n", "Sure.", [READ, READ]),
        (f"{tagged(ONE)} Done", " Done", [READ]),
        (tagged(NO_OBJECT), tagged(NO_OBJECT), []),
        ("Hm " + tagged(BROKEN), "Hm " + tagged(BROKEN), []),
        (tagged("{oops}") + "\n" + tagged(ONE), tagged("{oops}"), [READ]),
        (tagged('{"name": "a}') + tagged(ONE), tagged('{"name": "a}'), [READ]),
    ],
)
def test_markers_that_have_no_token_are_read_as_text(written, text, calls):
    for size in (1, 2, 5, 1000):
        reader, starts = TextReader(syntax.HERMES_CALLS, TOOLS, ()), range(0, len(written), size)
        pushed = [reader.push(written[at : at + size], last=at == starts[-1]) for at in starts]
        got = summed([event for events in pushed for event in events])
        assert (got.text, got.calls) == (text, calls)


@pytest.mark.timeout(60)  # a reader whose work grows with the square would take hours
def test_a_long_run_of_whitespace_does_not_hold_up_the_event_loop():
    reader, blanks = TextReader(syntax.HERMES_CALLS, TOOLS, ()), " " * 3_000_000
    assert reader.push(blanks) == []
    assert reader.push("a") == [blanks + "a"]
