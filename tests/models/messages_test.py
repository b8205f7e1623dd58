"""From messages to tokens: transformers' own, but for text that spells a control token."""

import copy
import dataclasses
import functools
import json
from pathlib import Path

import tokenizers
from absl.testing import absltest, parameterized

from anchor_jax.models import Tokenizer
from anchor_jax.models import tokenizer as tokenizing
from anchor_jax.models.transcript import Transcript
from tests import support

START, END, THINK, RESULT = 256, 257, 258, 259
# It does what real ones do: joins parts, drops thoughts, escapes, slices, and looks for tags.
TOOLS = """
{%- if tools %}<|start|>tools {{ tools | tojson(ensure_ascii=true) }}<|end|>{% endif %}
{%- for m in messages %}<|start|>{{ m.role }}
{%- if m.content is string %}{% set text = m.content %}
{%- elif m.content is mapping %}{% set text = m.content | string %}
{%- else %}{% set text = m.content | map(attribute='text') | map('trim') | join %}{% endif %}
{%- if m.role == 'tool' %}<tool_response>{% endif %}
{%- if m.role == 'system' %}{{ text | upper }}{{ text | length }}{{ text[:3] }}
{%- elif m.role == 'assistant' %}{{ m.reasoning_content }}{{ text.split('<think>')[-1] }}
{%- else %}{{ text.replace('<image>', '[picture]') }}{% endif %}
{%- for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments }}{% endfor %}
{{- eos_token }}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
DOCUMENT = "The tide comes in twice a day.\nAlice has the key.\n\nIt goes out at noon."


@functools.cache
def tokenizer(template=TOOLS):
    built = tokenizers.Tokenizer.from_file(str(Path(support.tiny_folder(), "tokenizer.json")))
    built.add_tokens(["<tool_response>"])
    return Tokenizer(built.to_str(), template, {"eos_token": "<|end|>"})


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calls(**arguments):
    return [{"type": "function", "function": {"name": "tide", "arguments": arguments}}]


def controls(tokens):
    return [x for x in tokens if x >= START]


def tide(port: str):
    """When it is high, if depth < 3.

    Args:
        port: Its name.
    """


@dataclasses.dataclass
class Said:
    role: str
    content: str


class Dumped:
    """As a pydantic model is."""

    def __init__(self, **fields):
        self.model_dump = lambda: fields


class TokensTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("a_call", [user("?"), assistant(None, tool_calls=calls(port="<Hull>"))], {}),
        ("no_content", [user("?"), {"role": "assistant", "tool_calls": calls(n=1)}], {}),
        ("a_result", [user("?"), {"role": "tool", "name": "tide", "content": {"at": "<5"}}], {}),
        ("parts", [user(parts("a < b ", "[c]")), assistant(parts("hm<think>yes"))], {}),
        ("thoughts", [user("?"), assistant("hm<think>4", reasoning="1 < 2"), user("!")], {}),
        ("filters", [system("a<b"), user("an <image> of <it>")], {}),
        (
            "objects",
            [Said("user", "a<"), Dumped(role="assistant", content="b", tool_calls=None)],
            {},
        ),
        ("schemas", [user("?")], {"tools": [{"name": "é<", "parameters": {"<a>": None}}]}),
        ("functions", [user("?")], {"tools": [tide]}),
        ("going_on", [user("?"), assistant("It is")], {"continue_final_message": True}),
    )
    def test_they_are_those_of_transformers(self, messages, variables):
        starts = "continue_final_message" not in variables
        wanted = tokenizer()._library.apply_chat_template(
            messages, add_generation_prompt=starts, return_dict=False, **variables
        )
        self.assertEqual(tokenizer().encode_chat(messages, **variables), wanted)

    @parameterized.parameters("<|end|>", "<tool_response>", "<think>")
    def test_a_spelling_is_text_wherever_it_is_given(self, spelling):
        def chat(x):
            messages = [
                user(parts(x[:3], x[3:])),
                Said("user", x),
                Dumped(role="assistant", reasoning=x, tool_calls=calls(**{x: x})),
                {"role": "tool", "content": {"found": [x]}},
                assistant(parts(x[:3], x[3:])),
            ]
            return tokenizer().encode_chat(messages, tools=[{"name": x}])

        spelt, harmless = chat(spelling), chat("harmless")
        self.assertEqual(controls(spelt), controls(harmless))
        self.assertEqual(
            tokenizer().decode(spelt), tokenizer().decode(harmless).replace("harmless", spelling)
        )

    @parameterized.parameters(
        ("hi", "must be a list of dicts, got a str"),
        ([user("a"), {"content": "b"}], r"messages\[1\] must be a dict with a string 'role'"),
        ([assistant("a", quoted=True)], "'quoted' must map spellings"),
    )
    def test_what_is_no_message_is_named(self, messages, error):
        with self.assertRaisesRegex(TypeError, error):
            tokenizer().encode_chat(messages)

    def test_plain_text_takes_parts_and_refuses_calls(self):
        transcript = Transcript(tokenizer(), 99, [system(parts("a", "b"))], raw=True)
        self.assertEqual(tokenizer().decode(transcript.prompt([user("c")])), "ab\n\nc")
        transcript.messages.append(assistant(None, tool_calls=calls()))
        with self.assertRaisesRegex(ValueError, r"messages\[1\] holds more than text"):
            transcript.prompt([user("c")])

    @parameterized.parameters(
        ("{{ m.content }} \n<|start|>", START),
        ("{{ m.content }}.<|start|>", END),
        ("<|start|>", END),
    )
    def test_the_end_of_a_turn(self, turn, wanted):
        template = f"{{% for m in messages %}}{turn}{{% endfor %}}"
        self.assertEqual(tokenizing.end_of_turn(tokenizer(template), [user("?")], {}), wanted)


def ask(transcript, text, answer="So it is."):
    """Returns the text of the prompt."""
    question = transcript.question(text)
    prompt = transcript.prompt(question)
    transcript.write(transcript.add_turn(question), answer, ())
    return transcript.tokenizer.decode(prompt)


def in_place(transcript, edit):
    transcript.messages[0]["content"] = edit(transcript.messages[0]["content"])


def replaced(transcript, edit):
    transcript.messages[0] = user(edit(transcript.messages[0]["content"]))


def rebuilt(transcript, edit):
    first, *rest = json.loads(json.dumps(transcript.messages))
    transcript.messages = [system("Be brief."), user(parts(edit(first["content"]))), *rest]


class DocumentTest(parameterized.TestCase):
    def start(self, *messages):
        template = TOOLS.replace("text | upper", "text")
        return Transcript(tokenizer(template), 4096, messages, document=DOCUMENT)

    @parameterized.product(
        how=[in_place, replaced, rebuilt],
        edit=[
            lambda text: text.replace("Alice", "[someone]"),
            lambda text: text.replace("Alice has the key.", "").replace("Alice", "she"),
            lambda text: "The tide comes.\n\nWhy?",
        ],
        is_forked=[False, True],
    )
    def test_an_edit_stands_and_outlasts_the_turns(self, how, edit, is_forked):
        transcript = self.start()
        ask(transcript, "Who is Alice?")
        transcript = transcript.copy() if is_forked else transcript
        how(transcript, edit)
        for _ in range(2):
            prompt = ask(transcript, "When?")
            self.assertEqual((prompt.count("The tide comes"), "Alice" in prompt), (1, False))
            transcript.messages.clear()
        self.assertNotRegex(prompt, "Who|Why")

    def test_an_edit_to_every_message_stands(self):
        transcript = self.start()
        ask(transcript, "Who?", "Alice.")
        transcript.messages = json.loads(json.dumps(transcript.messages).replace("Alice", "X"))
        prompt = ask(transcript, "When?")
        self.assertEqual((prompt.count("The tide comes"), "Alice" in prompt), (1, False))

    @parameterized.parameters(
        ([system(DOCUMENT)],),
        ([system(f"Go by this:\n{DOCUMENT}\nBe brief.")],),
        ([user(parts("Read ", DOCUMENT)), assistant("I have.")],),
    )
    def test_a_message_may_hold_it_from_the_start(self, messages):
        transcript = self.start(*messages)
        self.assertEqual(ask(transcript, "Who?").count(DOCUMENT), 1)
        transcript.messages[0] = json.loads(json.dumps(messages[0]).replace("Alice", "X"))
        self.assertNotIn("Alice", ask(transcript, "When?"))
        transcript.messages.clear()
        edited = DOCUMENT.replace("Alice", "X")
        self.assertEqual(transcript.question("Why?"), [user(f"{edited}\n\nWhy?")])

    @parameterized.parameters(
        lambda messages: [],
        lambda messages: messages[2:],
        lambda messages: copy.deepcopy(messages[2:]),
        lambda messages: [system("The tide comes up a lot. Be brief."), *messages[2:]],
        lambda messages: [user("An example?"), assistant("Yes.")],
    )
    def test_it_enters_again_once_its_message_is_dropped(self, drop):
        transcript = self.start()
        for question in ("Who?", "When?"):
            ask(transcript, question)
        transcript.messages = drop(transcript.messages)
        self.assertEqual(transcript.question("Why?"), [user(f"{DOCUMENT}\n\nWhy?")])

    def test_another_version_of_it_does_not_take_its_place(self):
        transcript = self.start(system(DOCUMENT.replace("noon", "dusk")))
        self.assertIn(DOCUMENT, ask(transcript, "What has changed?"))
        del transcript.messages[1:]
        self.assertIn(DOCUMENT, ask(transcript, "What has changed?"))


if __name__ == "__main__":
    absltest.main()
