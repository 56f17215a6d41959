from rich.text import Text

from fabric_assets.cli import output

NAME = "a\x1b]0;title\x07\x9b2J\r\u202e\udce9é.csv"


def test_control_characters_are_spelled_out_and_line_breaks_stay(capsys):
    output.out.print(f"{NAME}\r\nnext")
    output.out.print(Text(NAME))
    output.print_table([NAME], [[NAME]])
    output.err.print(ValueError(NAME))
    printed = "".join(capsys.readouterr())
    assert printed.startswith(
        r"a\x1b]0;title\x07\x9b2J\r\u202e\udce9é.csv" + "\nnext\n"
    )
    assert printed.count(r"\x1b]0;title") == 5
    assert printed.replace("\n", "").isprintable()


def test_a_status_line_is_plain_text(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    console = type(output.err)()
    for message in (f"[link=x]{NAME}", Text(f"[link=x]{NAME}")):
        with console.status("Starting") as status:
            status.update(message)
        printed = capsys.readouterr().out
        assert r"[link=x]a\x1b]0;title" in printed
        assert "\x1b]" not in printed
