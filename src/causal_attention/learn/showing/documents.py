"""The steps as Markdown, LaTeX and HTML. Labels are the user's, and are escaped in each."""

import html
import re

from ..steps import Cell, Table

_TITLE = "Causal attention, step by step"

_LATEX_START = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=2cm]{geometry}
\usepackage{color,graphicx}
\setlength{\parindent}{0pt}
% Shrinks a table that is wider than the page.
\newcommand{\fit}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}}
% pdfLaTeX stops at a letter that it does not know, so it gets the letter's code instead.
\newcommand{\letter}[2]{\ifdefined\DeclareUnicodeCharacter\ifcsname u8:\detokenize{#1}\endcsname
  \else\DeclareUnicodeCharacter{#2}{[U+#2]}\fi\fi}"""

_LATEX_ESCAPES = str.maketrans(
    {char: "\\" + char for char in "#$%&_{}"}
    | {char: char + "{}" for char in "-,<>"}  # in pairs, these would join into one sign
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
    }
)


def as_markdown(summary: list[str], tables: list[Table]) -> str:
    def line(*cells: str) -> str:
        return f"| {' | '.join(cells)} |"

    def text(label: str) -> str:
        """Not every dialect lets a backslash escape HTML's own three signs."""
        return html.escape(re.sub(r"[!-%'-/:;=?@\[-`{-~]", r"\\\g<0>", label), quote=False)

    lines = [f"# {_TITLE}", "", *summary]
    for table in tables:
        lines += ["", f"## {table.heading}", "", line("", *map(text, table.columns))]
        lines.append(line(*["---:"] * (len(table.columns) + 1)))
        for label, cells in table.rows:
            numbers = (f"*{cell.text}*" if cell.is_hidden else cell.text for cell in cells)
            lines.append(line(text(label), *numbers))
    return "\n".join(lines) + "\n"


def as_latex(summary: list[str], tables: list[Table]) -> str:
    def text(label: str) -> str:
        """In braces, or a `[` or `*` would be read as part of the line break before it."""
        return "{" + label.translate(_LATEX_ESCAPES) + "}"

    def number(cell: Cell) -> str:
        shown = "$" + cell.text.replace("inf", r"\infty").replace("e", r"\mathrm{e}") + "$"
        return rf"\textcolor[gray]{{0.5}}{{{shown}}}" if cell.is_hidden else shown

    def heading(plain: str) -> str:
        formula = re.sub(r"sqrt\((\d+)\)", r"\\sqrt{\1}", plain).replace(" * ", r" \cdot ")
        return re.sub(r"Q K\^T[^,]*", r"\\boldmath$\g<0>$", formula)

    body = [rf"\section*{{{_TITLE}}}", *summary]
    for table in tables:
        body += [
            "",
            rf"\subsection*{{{heading(table.heading)}}}",
            rf"\fit{{\begin{{tabular}}{{r|{'r' * len(table.columns)}}}",
            " & ".join(["", *map(text, table.columns)]) + r" \\ \hline",
            *(" & ".join([text(name), *map(number, cells)]) + r" \\" for name, cells in table.rows),
            r"\end{tabular}}",
        ]
    foreign = sorted({char for line in body for char in line if not char.isascii()})
    letters = [rf"\letter{{{char}}}{{{ord(char):04X}}}" for char in foreign]
    return "\n".join([_LATEX_START, *letters, r"\begin{document}", *body, r"\end{document}", ""])


def as_html(summary: list[str], tables: list[Table]) -> str:
    return (
        f'<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_TITLE}</title>\n</head>\n"
        '<body style="font-family:system-ui,sans-serif;max-width:60em;margin:2em auto;'
        f'padding:0 1em">\n<h1>{_TITLE}</h1>\n{as_html_fragment(summary, tables)}</body>\n</html>\n'
    )


def as_html_fragment(summary: list[str], tables: list[Table]) -> str:
    """Styles are inline and translucent, to suit any notebook and its dark theme."""
    spacing = "padding:0.2em 0.7em;text-align:right;white-space:pre"

    def label(text: str, scope: str) -> str:
        # Notebooks typeset what stands between dollar signs, except in <code>.
        return f'<th scope="{scope}" style="{spacing}"><code>{html.escape(text)}</code></th>'

    def number(cell: Cell) -> str:
        shade = f";background:rgba(66,146,198,{0.7 * cell.weight:.2f})" if cell.weight else ""
        return f'<td style="{spacing}{shade}{";opacity:0.5" * cell.is_hidden}">{cell.text}</td>'

    lines = [f"<p>{html.escape(' '.join(summary))}</p>"]
    for table in tables:
        lines += [
            f"<h4>{html.escape(table.heading)}</h4>",
            '<div style="overflow-x:auto">',
            '<table style="border-collapse:collapse;font-variant-numeric:tabular-nums">',
            f"<tr><td></td>{''.join(label(text, 'col') for text in table.columns)}</tr>",
            *(
                f"<tr>{label(text, 'row')}{''.join(map(number, cells))}</tr>"
                for text, cells in table.rows
            ),
            "</table></div>",
        ]
    return "\n".join(lines) + "\n"
