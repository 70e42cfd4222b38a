"""The report as a notebook shows it."""

import html


class Report:
    """The page of `tutti.report()`. A notebook shows it inline, and `html` is its text."""

    def __init__(self, page: str) -> None:
        self.html = page

    def _repr_html_(self) -> str:
        # The frame keeps the page's styles and the notebook's apart.
        return (
            f'<iframe title="tutti report" sandbox srcdoc="{html.escape(self.html)}" '
            'style="width: 100%; height: 48rem; border: 0; resize: vertical"></iframe>'
        )

    def __repr__(self) -> str:
        return "<tutti report: show it in a notebook, or write it with tutti.report(path)>"
