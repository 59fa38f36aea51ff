from pcir.display import text_table
from pcir_cli.tables import echo


def test_escape_codes_and_markup_stay_text(capsys):
    echo("a\x1b]0;title\x07\x9b2J\r\nb")
    echo(text_table([["site", "flagged"], ["\x1b[2J[red]", "1"], ["東京", "20"]]))
    assert capsys.readouterr().out.splitlines() == [
        r"a\x1b]0;title\x07\x9b2J\r",
        "b",
        "site          flagged",
        r"\x1b[2J[red]        1",
        "東京               20",
    ]
