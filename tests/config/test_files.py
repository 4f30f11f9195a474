import codecs
import re
from pathlib import Path

import pytest

from gradhooks.config import Config, ConfigWarning, combine, load
from gradhooks.errors import ConfigError

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "examples" / "configs"
SAVED_AS = {
    "plain": str.encode,
    "mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "tabs": lambda text: text.replace("  ", "\t").replace(" = ", "\t=\t").replace(": ", ":\t").encode(),
    "capitals": lambda text: (
        text.replace("true", "@").upper().replace("@", "true").replace("RUNS/FIRST", "runs/first").encode()
    ),
    "one tab": lambda text: text.replace("  ", "\t", 1).encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32 with no mark": lambda text: text.encode("utf-32-le"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "pasted from a page": lambda text: text.replace("  ", "\xa0 ").encode(),
    "trailing blanks": lambda text: text.replace("\n", " \t\xa0\n").encode(),
}


@pytest.mark.parametrize("name", ["job.toml", "job.yaml", "job.json"])
def test_every_format_says_the_same_however_it_is_saved(write, name):
    expected = load(
        {
            "strategy": {"name": "size", "bucket_size": 8 << 20},
            "telemetry": {"dir": "runs/first"},
            "watchdog": {"warn_after": 30, "abort_after": 300},
        }
    )
    for way, save in SAVED_AS.items():
        content = save((SAMPLES / name).read_text())
        assert load(write(name, content)) == load(write("no-suffix", content)) == expected, way


def test_the_samples_and_the_manuals_examples_load(write):
    blocks = re.findall(r"```(toml|yaml)\n(.*?)```", (ROOT / "docs" / "config.md").read_text(), re.DOTALL)
    paths = [*SAMPLES.iterdir(), *(write(f"{n}.{kind}", text) for n, (kind, text) in enumerate(blocks))]
    assert blocks and all(load(path) != Config() for path in paths)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.toml", ""),
        ("a.json", " \n"),
        ("a.yaml", "---\n# nothing\n"),
        ("a.yml", "codec:\n"),
        ("a", "\ufeff"),
    ],
)
def test_an_empty_file_is_the_defaults(write, name, content):
    assert load(write(name, content)) == Config()


def test_toml_without_quotes(write):
    config = load(write("a.toml", "overlap = False\n[strategy]\nname = size # why\nbucket_size = 2 MiB"))
    assert config == load({"overlap": False, "strategy": {"name": "size", "bucket_size": 2 << 20}})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.toml", '[strategy]\r\nname = "size"\r\nbucket_size = "2 MiB"\r\n'.encode("utf-16")),
        ("a.toml", "overlap = True\n[strategy]\nname = size\nbucket_size = 2 MiB\n"),
        ("a.toml", "[strategy] # it's\nname\xa0=\xa0size\t# \"\nbucket_size = 2\xa0MiB\xa0\n"),
        ("a.yaml", "Strategy:\n\tname: size\n\tbucket-size: 2 mb\n"),
        ("a.yaml", "strategy: # it's\n\tname:\t'size'\t# \"\n\tbucket_size:\xa02\tMiB\n"),
    ],
)
def test_loosely_written_files(write, name, content):
    assert load(write(name, content)) == load({"strategy": {"name": "size", "bucket_size": 2 << 20}})


ODD = ["\t", "\xa0", " \t\xa0 ", "\x85", " \u2028 ", "\u2029", "\u3000", "\ufeff", " # = ", ".a" * 300]
QUOTED = [  # a file with @ in its text, and that text
    ("a.toml", '[codec.options]\nx\xa0=\xa0"@a\\"@"\ny = 1', '@a"@'),
    ("a.toml", "[codec.options] # '\nx = '@a\\@'\ny = 1", "@a\\@"),
    (
        "a.toml",
        '[codec.options]\nx = """\n@a = True\nb = 2 MiB\n""@""""\ny = 1',
        '@a = True\nb = 2 MiB\n""@"',
    ),
    ("a.toml", "[codec.options]\nx = '''@\nb = word # @\n'''\ny\xa0= 1", "@\nb = word # @\n"),
    ("a.json", '{"codec":\xa0{"options":\t{"x": "@a\\"\\\\@",\xa0"y": 1}}}', '@a"\\@'),
    ("a.yaml", 'codec:\n  options:\n    x: "@a\\"@"\n    y: 1', '@a"@'),
    ("a.yaml", "codec:\n\toptions:\t{x:\t'@it''s@',\xa0y:\t1}", "@it's@"),
    ("a.yaml", 'codec:\n\toptions:\n\t\tx: "a@b\n\t\t\tc@d"\n\t\ty: 1', "a@b c@d"),
    ("a.yaml", "codec:\n  options:\n    x: |\n      a@\n      @b\n\n      @\n    y: 1", "a@\n@b\n\n@\n"),
    ("a.yaml", "codec:\n\toptions:\n\t\tx: |-\t# c\n\t\t\ta@\n\t\t\t@b\n\t\ty: 1", "a@\n@b"),
    ("a.yaml", "codec:\n  options:\n    x: |2\n\t\t\t@a\n    y: 1", "@a\n"),
    ("a.yaml", "codec:\n\xa0 options:\n\xa0 \xa0 x: |\n\xa0 \xa0 \xa0 a@\n\xa0 \xa0 y: 1", "a@\n"),
    ("a.yaml", "codec:\n\toptions:\n\t\tx: >-\n\t\t\t\ta@b\n\t\t\t\tc@\n\t\ty: 1", "a@b c@"),
]


@pytest.mark.parametrize(("name", "content", "text"), QUOTED)
def test_quoted_text_comes_through_as_written(write, name, content, text):
    for odd in ODD:
        for line_end in ("\n", "\r\n"):
            config = load(write(name, content.replace("@", odd).replace("\n", line_end)))
            assert config.codec.options == {"x": text.replace("@", odd), "y": 1}, odd


@pytest.mark.parametrize(("indent", "first"), [("  ", "\t"), ("  ", "\xa0"), ("\t", "\xa0"), ("\xa0", "\t")])
def test_a_block_scalar_may_begin_with_a_blank_that_does_not_indent_it(write, indent, first):
    content = f"codec.options:\n{indent}x: |\n{indent * 2}{first}a\n{indent * 2}b\n"
    assert load(write("a.yaml", content)).codec.options == {"x": f"{first}a\nb\n"}


def test_quoted_keys_and_settings_come_through_as_written(write):
    path = write("a.yaml", 'codec.options: {"a\t\xa0b": 1}')
    options = combine(path, ['codec.options.x=["a\t\xa0b"]'])["codec"]["options"]
    assert options == {"a\t\xa0b": 1, "x": ["a\t\xa0b"]}


def test_paths_and_patterns_come_through_as_written(write):
    content = 'strategy: {name: groups, groups: ["a\xa0b"]}\ntelemetry:\n  dir: >\n    my\xa0runs\n'
    config = load(write("a.yaml", content))
    assert (config.strategy.groups, config.telemetry.dir) == ((("a\xa0b",),), "my\xa0runs")
    with pytest.warns(ConfigWarning, match="telemetry.dir: .* begins or ends with a space"):
        assert load(write("a.toml", 'telemetry.dir = "runs\xa0"')).telemetry.dir == "runs\xa0"
    with pytest.warns(ConfigWarning, match='strategy.groups: " b" begins or ends with a space'):
        assert load({"strategy": "groups", "strategy.groups": [["a", " b"]]}).strategy.groups == (
            ("a", " b"),
        )


def test_yaml_takes_values_at_their_word(write):
    text = (
        "strategy: {depth: 010, options: &o {country: no, rate: 1e-3}}\ncodec: {options: {<<: *o, rate: 2}}\n"
    )
    config = load(write("a.yaml", text + "telemetry: {dir: 2026-01-02}"))
    assert (config.strategy.depth, config.telemetry.dir) == (10, "2026-01-02")
    assert config.strategy.options == {"country": "no", "rate": 0.001}
    assert config.codec.options == {"country": "no", "rate": 2}


def bomb(level):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {level.replace('@', f'*a{n}')}\n" for n in range(40)
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", "overlap = true\noverlap = false\n", "line 2 .* given twice"),
        ("a.toml", "[codec]\n[codec]\n", "line 2 .* given twice"),
        ("a.yaml", "codec:\n  rank: 1\n  rank: 2\n", "line 3 .* given twice"),
        ("a.json", '{"overlap": true, "overlap": false}', '"overlap" is given twice'),
        ("a.toml", "\n[codec\n", "line 2 is not valid TOML"),
        ("a.toml", "transport = \u201cauto\u201d", "straight quotes"),
        ("a.json", '{\n"overlap": tru}', "line 2 is not valid JSON"),
        ("a.yaml", "strategy:\n  groups: [*.bias]\n", "line 2 .* in quotes"),
        ("a.yaml", "overlap: true\n---\noverlap: false\n", "several YAML documents"),
        ("a.yaml", "overlap: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a.yaml", "overlap: !!bool maybe", "not valid YAML"),
        ("a.yaml", bomb("[@, @]"), "limit of 20,000 values"),
        ("a.yaml", bomb("{<<: [@, @]}"), "limit of 20,000 values"),
        ("a.yaml", "codec: &loop {options: *loop}", "limit of 16 levels"),
        ("a.yaml", "[" * 100_000, "limit of 16 levels"),
        ("a.json", "[" * 100_000, "limit of 16 levels"),
        ("a.toml", "a = " + "[" * 100_000, "limit of 16 levels"),
        ("a.toml", "a." * 100_000 + "a = 1", "limit of 16 levels"),
        ("a.toml", "#" * 300_000, "limit of 256 KiB"),
        ("a.toml", b"\n# caf\xe9\n", "line 2 is not UTF-8"),
        ("a.toml", "\n\n# \u010a".encode("utf-16")[:-1], r"line 3 is not UTF-16-LE text \(truncated"),
        ("a.toml", 'codec.options.x = """\na = b # \\q\n"""', "line 2 is not valid TOML"),
        ("a.toml", 'a = "' + '\\"' * 100_000, "line 1 is not valid TOML"),
        ("a.json", '{"transport": "auto,\n"overlap": true}', "line 1 is not valid JSON"),
        ("a.yaml", 'telemetry: {dir: "a\tb"}', "holds a tab"),
        ("a.toml", b"PK\x03\x04\x00\x00", "not a text file"),
        ("a.yaml", "just words", "a table of keys"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_errors_name_the_file(write, name, content, message):
    with pytest.raises(ConfigError, match=f"{name}: .*{message}"):
        load(write(name, content))


def test_unreadable_paths(tmp_path):
    for path, reason in ((tmp_path / "absent.toml", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(ConfigError, match=reason):
            load(path)
