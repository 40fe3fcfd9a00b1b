"""`tinygrad-gpt inspect`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from tinygrad_gpt.cli import options


def command(
    source: options.Model,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="Up to 256 tokens, and no more than the model's context.")
    ] = None,
    prompt_file: Annotated[str | None, Option(metavar="FILE", help="Read the prompt; - is standard input.")] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The page to write.")] = Path("inspect.html"),
    tokenizer: options.ModelTokenizer = None,
    encoding: options.Encoding = None,
    special: options.Special = False,
    device: options.Device = "auto",
) -> None:
    """Write a page that shows surprise, attention and predictions for a prompt. It works offline."""
    from tinygrad_gpt.analysis.inspection import check_length, inspection_page
    from tinygrad_gpt.text.reading import read_text
    from tinygrad_gpt.text.sources import hub_id
    from tinygrad_gpt.text.writing import check_ours, replacing

    if (prompt is None) == (prompt_file is None):
        raise ValueError("give the text to inspect with one of --prompt and --prompt-file")
    out = out.expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise ValueError(f"--out names the page to write, which must be a file that ends in .html; got {out}")
    check_ours(out, "<title>inspect</title>")
    text = read_text(prompt_file, encoding) if prompt_file else options.as_typed(prompt or "")
    check_length(text)
    title = source if hub_id(source) else Path(source).expanduser().resolve().name  # a page is made to be shared
    page = inspection_page(options.open_model(source, device, None, tokenizer), text, title=title, special=special)
    with replacing(out.parent) as aside:
        (aside / out.name).write_text(page, encoding="utf-8")
    print(out)
