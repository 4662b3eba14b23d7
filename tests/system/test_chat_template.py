"""Chat templates against transformers, which renders them with jinja2."""

import itertools
import json
import random

import pytest
from text_driver import ask, byte_vocabulary, make_tokenizer
from tokenizers import models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": 'Météo <now> & "later"\n🦤',
            "parameters": {
                "type": "object",
                "properties": {
                    "town": {"type": "string", "description": "Where", "enum": ["Zürich", "Oslo"]},
                    "days": {"type": "integer", "description": "How many", "maximum": 2**64 - 1},
                    "hours": {"type": "array", "description": "When", "items": {"type": "number"}},
                },
                "required": ["town"],
            },
        },
    }
]
CALL = {
    "type": "function",
    "id": "call00001",
    "function": {
        "name": "weather",
        "arguments": {"town": "  Zürich\n", "days": 2, "hours": [1.0, 2.5e-7], "all": None},
    },
}
SYSTEM = {"role": "system", "content": "Be brief. "}
QUESTION = {"role": "user", "content": " Is it raining in 東京?\r\n"}
ANSWER = {"role": "assistant", "content": "No.", "reasoning_content": "\nLook outside.\n"}
RESULT = {"role": "tool", "content": '{"rain": false}', "tool_call_id": "call00001"}
PARTS = {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}
CONVERSATIONS = [
    [QUESTION],
    [SYSTEM, QUESTION, ANSWER, QUESTION],
    [QUESTION, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}, QUESTION],
    [SYSTEM, QUESTION, {**ANSWER, "tool_calls": [CALL]}, RESULT],
    [QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]}, RESULT, RESULT],
    [PARTS],
    [QUESTION, SYSTEM],
]
OPTIONS = [
    {},
    {"add_generation_prompt": False},
    {"enable_thinking": False, "tools": TOOLS},
    {"reasoning_effort": "low", "preserve_thinking": False, "tools": TOOLS},
    {"reasoning_effort": "high"},
]
CHATS = list(itertools.product(CONVERSATIONS, OPTIONS))

DATA = {
    "s": " Héllo, wörld\u3000",
    "n": [3, 1, 2],
    "d": {"b": 1, "A": [True, None, 1.5], "items": "it's", "é": {}},
    "people": [{"name": "bo", "age": 30}, {"name": "Al", "age": 20, "pet": {"kind": "cat"}}],
    "odd": "\0\x1f\x7f\xa0\xad\"'\\\b\f\t\u2028é🦤",
    "tools": TOOLS,
}
EXPRESSIONS = r"""
1 + 2 * 3 - 4, 7 // 2, -7 // 2, 7 % -3, -7 % 3, 7 / 2, 2 ** 10, 2 ** -1, -2 ** 2, 7.5 // 2
-7.5 % 2, 1.0, 1e16, 1e15, 0.0001, 0.00001, 1 / 3, -0.0, 1_000, 1e308 * n[0], true + 1, +n[0]
2 ** 3 ** 2, 'a' ~ 1 ~ none ~ missing ~ [1], 'ab' * 2, 2 * [0], 'x' * -1, n + [4], 2 * 3 ~ 4
'a' 'b' "c", '\n\t\\\'\x41\u00e9\U0001f9a4\101\q', "}}", {'a': {'b': 1}}, (), (1,), [1, ]
{1: 2, none: 3}, 1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 1 == true, 'a' != 'b', [1, 2] <= [1, 3]
(1, 2) == [1, 2], d == d, 'll' in s, 2 in n, 'b' in d, 'z' not in d, 1 in missing, not 1 in n
'' in '', missing == none, 0 or 'x', 1 and [], '' and 1, not n, none or missing, 1 if n else 2
1 if 0, 1 if 0 else 2 if 0 else 3, n[0], n[-1], n[5], n.1, s[2], s[-1], d['A'][2], d.b, d.z
d['items'], none.x, n['x'], [n].0.1, n[1:], n[:-1], n[::-1], n[5:], n[-9:9], n[2:0:-1], n[::2]
s[1:4], s[::-2], s[4:1], ''[::-1], n[none:1], s.strip(), s.lstrip(), s.rstrip()
s.strip(' H\u3000'), 'éaé'.strip('é'), s.strip(''), '\x1c\x85a'.strip(), s.split(), s.split('l')
s.split('l', 1), ' a  b c '.split(none, 1), ''.split(), ''.split(','), s.split(sep='ö')
s.startswith(' H'), s.endswith(('x', '\u3000')), s.upper(), s.lower(), 'éA b'.capitalize()
'ab cD'.title(), s.replace('l', 'L'), s.replace('l', '', 2), 'éa'.replace('', '-')
''.replace('', '-'), s.find('w'), s.find('z'), '-'.join(['a', 'b']), '{}:{{{}}}'.format(1, 'a')
'{1}{0}{x}'.format('a', 'b', x=n), s['upper'](), d.get('b'), d.get('z'), d.get('z', 0)
d.keys() | list, d.values() | list, d.items() | list, d | items | list, s | trim, 1 | trim
'xax' | trim('x'), s | length, d | count, missing | length, missing | items | list
missing | default('x'), none | default('x'), '' | d('x', true), missing | default, n | string
1 | safe ~ 'a', s | upper, 'Ab' | lower, 'ab cd' | capitalize, 'ab cd' | title, 121 | replace(1, 3)
-1 | abs, -1.5 | abs, '12' | int, ' 1.9 ' | int, 'x' | int, 'x' | int(7), 2.9 | int, none | int
'1e3' | float, 2 | float, 'x' | float, 'a\n\nb\n' | indent, 'a\r\nb' | indent(2, true)
'a\n\nb' | indent('>', blank=true), '' | indent(first=true), n | first, n | last, [] | first
s | first, 'ab' | list, d | list, n | reverse | list, 'aé' | reverse, n | join, n | join(', ')
people | join('/', attribute='name'), n | min, n | max, people | max(attribute='age'), n | sort
n | sort(reverse=true), people | sort(attribute='name'), ['a', 'B'] | sort(case_sensitive=true)
d | dictsort, {'a': 2, 'b': 1} | dictsort(by='value'), ['a', 'A', 1, 1, 'b'] | unique | list
people | map(attribute='name') | list, people | map(attribute='pet', default=0) | list
n | map('string') | join, n | select('odd') | list, n | reject('equalto', 1) | list
[0, 1] | select | list, none | select | list, people | selectattr('pet') | list
people | rejectattr('age', '>', 25) | map(attribute='pet.kind') | list
'yes' if [] | select else 'no', n | select('in', [1, 2]) | list
['ab'] | map('replace', 'a', 'c') | list, d | tojson, tools | tojson, tools | tojson(indent=2)
[[], {}] | tojson(indent=0), {1: 2, none: 1e16} | tojson, odd, odd | tojson
odd | tojson(ensure_ascii=true), d | tojson(sort_keys=true, separators=(',', ':')), tools
s is string, n is iterable, d is mapping, d is sequence, 1 is iterable, missing is iterable
n is not mapping, missing is defined, missing is undefined, none is none, 1 is true, true is true
0 is false, true is boolean, true is number, true is integer, 1.0 is float, 4 is even
4 is divisibleby 2, 4 is divisibleby(3), 1 is in n, false is sameas false, 0 is sameas false
n is sameas n, 1 is lt 2, 1 is ge(2), 1 is ne 1, d.items is defined, range(3) | list
range(1, 7, 2) | list, range(3, 0, -1) | list, dict(a=1), dict(d, b=2), strftime_now('%%')
bos_token, eos_token, documents, add_generation_prompt, messages
""".strip().splitlines()
STATEMENTS = [
    "{% for x in n %}{{ loop.index }}{{ loop.index0 }}{{ loop.revindex }}{{ loop.revindex0 }}"
    "{{ loop.first }}{{ loop.last }}{{ loop.length }}{{ loop.previtem }}{{ loop.nextitem }};"
    "{% endfor %}",
    "{% for x in n if x > 1 %}{{ x }}{{ loop.last }}{% endfor %}{% for x in [] %}a{% else %}b"
    "{% endfor %}{% for k, (a, b) in [(1, 'xy')] %}{{ k ~ b ~ a }}{% endfor %}",
    "{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x == 3 %}{% break %}{% endif %}"
    "{% for y in 'ab' %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set a = 1 %}{% for x in n %}{{ a }}{% set a = x %}{{ a }}{% endfor %}{{ a }}{{ x }}"
    "{% if a %}{% set b, c = 2, 3 %}{% endif %}{{ b }}{{ c }}",
    "{% set ns = namespace(sum=0) %}{% for x in n %}{% set ns.sum = ns.sum + x %}{% endfor %}"
    "{{ ns.sum }}{{ ns['sum'] }}{{ ns.other is defined }}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a }}{{ b }}{{ c }}{{ top }}{{ x }}{% endmacro %}"
    "{% set top = 't' %}{% for x in [1] %}{{ m(x) }}{{ m(1, c=2) | length }}{% endfor %}{{ m() }}",
    "{% macro count(k) %}{{ k }}{{ count(k - 1) if k }}{% endmacro %}{{ count(40) }}",
    "{% set a %} x{{ 1 }} {% endset %}{% set b | trim | upper %} y {% endset %}[{{ a }}{{ b }}]"
    "{% filter upper %}z{% endfilter %}{% generation %}g{% endgeneration %}",
    "a\r\n  {% if 1 %}\r\n  b\rc {# note #}\n\t{% endif %}\n{ d }\n\n",
]
# transformers rejects each of these, and so must we.
FAULTY = [
    *["{{ 1", "{% if 1 %}", "{% endif %}", "{{ 'a }}", "{# a", "{{ 1 + }}", "{% break %}"],
    *["{% if 1 %}{% endfor %}", "{{ missing.x }}", "{{ missing[0] }}", "{{ 'a' + 1 }}", "{{ }}"],
    *["{{ 1 / 0 }}", "{{ n.append(1) }}", "{{ 1 | nothing }}", "{{ 1 < 'a' }}", "{{ n[::0] }}"],
    *["{% for x in none %}{% endfor %}", "{% set a, b = n %}", "{% set d.b = 1 %}", "{{ 1 in s }}"],
    *["{% macro m() %}{% endmacro %}{{ m(1) }}", "{{ missing | tojson }}", "{{ range(100001) }}"],
    *["{{ none | length }}", "{{ raise_exception('no') }}", "{{ n | items | list }}"],
]


@pytest.fixture(scope="module")
def byte_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = make_tokenizer(models.BPE(byte_vocabulary(), []), "llama-bpe")
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|begin_of_text|>",
        eos_token="<|im_end|>",
        chat_template="replaced by each test",
    ).save_pretrained(folder)
    return folder


def request_for(messages, variables, template=None):
    def split(message):
        extra = dict(message)
        content = extra.pop("content") if isinstance(message["content"], str) else ""
        return {"role": extra.pop("role"), "content": content, "extra": json.dumps(extra)}

    request = {"messages": [split(m) for m in messages], "variables": json.dumps(variables)}
    return request if template is None else {**request, "template": template}


def compare(folder, cases):
    """Checks each (messages, variables, template), and returns how many transformers accepted."""
    oracle = AutoTokenizer.from_pretrained(folder)
    accepted = 0
    for case, reply in zip(cases, ask(folder, [request_for(*c) for c in cases]), strict=True):
        messages, variables, template = case
        arguments = {"add_generation_prompt": True, "chat_template": template, **variables}
        try:
            text = oracle.apply_chat_template(messages, tokenize=False, **arguments)
        except Exception as error:
            assert "error" in reply, f"{case} should fail with: {error}"
            continue
        assert reply.get("text") == text, (case, reply.get("error"))
        assert reply["ids"] == oracle.apply_chat_template(messages, return_dict=False, **arguments)
        accepted += 1
    return accepted


def compare_templates(folder, templates):
    return compare(folder, [([QUESTION], DATA, template) for template in templates])


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_expressions(byte_model):
    templates = ["{{ [" + line + "] }}" for line in EXPRESSIONS]
    assert compare_templates(byte_model, templates) == len(templates)


def test_statements(byte_model):
    assert compare_templates(byte_model, STATEMENTS) == len(STATEMENTS)


def test_faulty_templates_are_rejected(byte_model):
    assert compare_templates(byte_model, FAULTY) == 0


def test_white_space_control(byte_model):
    rng = random.Random(3)

    def piece():
        left, right = rng.choices(["", "", "-", "+"], k=2)
        tags = [f"{{%{left} set a = 1 {right}%}}", f"{{#{left} a {right}#}}"]
        tags.append("{{" + left + " 1 " + right.strip("+") + "}}")
        return rng.choice([*tags, " ", "\t", "\n", "\n", "\r\n", "\xa0", "x"])

    templates = ["".join(piece() for _ in range(10)) for _ in range(500)]
    assert compare_templates(byte_model, templates) == len(templates)


def test_hub_model(hub_model):
    assert compare(hub_model, [(*chat, None) for chat in CHATS]) >= 30


def test_tiny_flash_next(tiny):
    assert compare(tiny, [(*chat, None) for chat in CHATS]) == 24
